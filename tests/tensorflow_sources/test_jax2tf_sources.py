import jax
import jax.numpy as jnp
import numpy as np
import pytest

from coldchain.core.errors import GateError, UnsupportedError

SAVED = {"saved_model": "saved"}
RANDOM = np.random.default_rng(0)
KERNEL, X = RANDOM.standard_normal((4, 4), "f"), RANDOM.standard_normal((3, 6, 4), "f")


def recurrent(kernel, x):
    pairs = x.reshape(x.shape[0], -1, 2, 4).mean(2) + jnp.take(kernel.repeat(3, 0), jnp.arange(x.shape[1] // 2), 0)
    last, _ = jax.lax.scan(lambda h, row: (jnp.tanh(h @ kernel + row), None), pairs[:, 0], pairs.swapaxes(0, 1))
    return jax.lax.cond(last.sum() > 0, jax.nn.softmax, jax.nn.sigmoid, last)


@pytest.fixture
def save(tf, tmp_path):
    def save(platforms, **functions):
        from jax.experimental import jax2tf

        module = tf.Module()
        module.kernel = tf.Variable(KERNEL, name="kernel")
        options = {"polymorphic_shapes": [None, "b, 2*n, 4"], "native_serialization_platforms": platforms}

        def signature(function):
            converted = jax2tf.convert(function, with_gradient=False, **options)
            spec = tf.TensorSpec([None, None, 4], name="x")
            return tf.function(lambda x: {"y": converted(module.kernel, x)}, [spec], autograph=False)

        tf.saved_model.save(module, str(tmp_path / "saved"), {name: signature(f) for name, f in functions.items()})

    return save


def test_an_export_for_another_platform_converts_to_every_format(save, source):
    save(["cuda"], serving_default=recurrent, scores=lambda kernel, x: x @ kernel)
    loaded = source({"x": X}, source=SAVED | {"signatures": ["serving_default", "scores"]})
    assert loaded.traced.constraints == ["mod(axis_1, 2) == 0", "floordiv(axis_1, 2) <= 12"]
    assert "XlaCallModule" not in {node.op for node in loaded.model.all_nodes()}
    loaded.check("tensorflow", "litert", "wasm")
    new = RANDOM.standard_normal((2, 10, 4), "f")
    np.testing.assert_allclose(loaded.run(x=new)["y"], recurrent(KERNEL, new), atol=1e-5)
    with pytest.raises(GateError):
        loaded.run(x=new[:, :9])


def test_inputs_may_fix_the_sizes(save, source):
    save(["tpu", "cpu"], serving_default=recurrent)
    loaded = source({"x": X}, source=SAVED, inputs={"x": {"shape": [3, 6, 4]}}).check("litert")
    assert loaded.traced.signatures["serving_default"].outputs["y"].shape == (3, 4)
    with pytest.raises(UnsupportedError, match="remainder 1"):
        source(source=SAVED, inputs={"x": {"shape": [3, 5, 4]}}, targets={"web": {"format": "tfjs"}})


def test_a_module_that_cannot_be_read_is_released_as_a_saved_model_only(save, source):
    save(["cpu"], serving_default=lambda kernel, x: x @ kernel.at[0].apply(jnp.sin))
    source({"x": X}, source=SAVED, constraints=["axis_1 % 2 == 0"]).check()
    with pytest.raises(UnsupportedError, match=r"scatters with a function.*web"):
        source(source=SAVED, targets={"web": {"format": "tfjs"}})


def test_an_export_in_16_bits_is_also_run_in_float32(save, tmp_path):
    from coldchain.sources.tensorflow.saved_models import OpenedSavedModel

    offsets = np.arange(200).reshape(50, 4).astype(jnp.bfloat16)

    def function(kernel, x):
        y = x.astype("bfloat16") @ kernel.astype("bfloat16") + jnp.asarray(offsets)[1]
        return jnp.maximum(y * 0.5, -jnp.inf).astype("f")

    save(["tpu"], serving_default=function)
    exact = OpenedSavedModel(tmp_path / "saved").call_in_float32("serving_default", {"x": X})
    np.testing.assert_allclose(exact["y"], (X @ KERNEL + [4, 5, 6, 7]) / 2, atol=1e-5)
