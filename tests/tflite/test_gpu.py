"""The real GPU delegate, in LiteRT.js."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from lowering.comparing import floats, graph_of, ints

from coldchain.core.differences import relative_error
from coldchain.core.errors import GateError
from coldchain.core.records import Example
from coldchain.graph.ir import DEFAULT_ENTRY, Model
from coldchain.store.arrays import put_arrays
from coldchain.targets.tflite import MAIN_FILE, TFLite, overflow, reading
from coldchain.targets.web import chromium

needs_chromium = pytest.mark.skipif(not any(map(shutil.which, chromium.NAMES)), reason="Chromium is not on the PATH")
TABLE, ROWS, KERNEL = floats(40, 32), floats(5, 8), floats(7, 7, 3, 8) / 12


def written(folder, function, *arrays, mode="none", **options):
    inputs = {f"x{at}": np.asarray(array) for at, array in enumerate(arrays)}
    examples = (Example(entry=DEFAULT_ENTRY, inputs=put_arrays(inputs)),)
    model = Model({DEFAULT_ENTRY: graph_of(function, *arrays)})
    support.write_model(model, "litert", folder, mode, examples if mode in ("int8", "int4") else (), **options)
    return inputs, examples


def error(runtime, folder, function, inputs):
    running = support.started(runtime)
    running.load(folder)
    got, wanted = running.call(DEFAULT_ENTRY, inputs).outputs, jax.tree.leaves(jax.jit(function)(*inputs.values()))
    return max(relative_error(got[f"y{at}"].astype("f4"), np.asarray(y, "f4")) for at, y in enumerate(wanted))


def attention(x):
    query, key, value = jnp.moveaxis(x.reshape(2, 5, 3, 4, 8), 2, 0)
    return jax.nn.dot_product_attention(query, key, value)


def decoding_step(token, position, cache):
    angles = position * np.float32([1, 0.1, 0.01, 0.001] * 2)
    x = jnp.asarray(TABLE)[token].reshape(1, 1, 4, 8) * jnp.cos(angles)
    cache = cache.at[:, position].set(x[:, 0, :2] * jnp.sin(angles))
    return jax.nn.dot_product_attention(x, cache, cache, mask=(jnp.arange(6) <= position)[None, None, None]), cache


def stem(x):
    y = jax.lax.conv_general_dilated(x, KERNEL, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return jax.nn.relu(y).reshape(-1, 32) @ TABLE.T


CASES = {
    "attention": (attention, floats(2, 5, 96)),
    "decoding step": (decoding_step, np.int32(7), np.int32(3), floats(1, 6, 2, 8)),
    "constants": (lambda x, v, s: (x + ROWS, x[None] * floats(2, 5, 8), v * ROWS[0], s * ROWS[1]), ROWS, ROWS[2], 2.0),
    "constant on the left": (lambda n, x: ((jnp.arange(8) <= n) * 1.0, ROWS.T @ x), np.int32(3), floats(5, 3)),
    "selects": (lambda x, y: jnp.where(x > 0, y, x), floats(2, 5, 8), floats(8)),
    "broadcasts": (lambda x: jnp.repeat(x, 2, 2), floats(1, 5, 2, 8)),
    "padding": (lambda x, y: (jnp.pad(x, 1), jnp.pad(y, 1, constant_values=2.0)), floats(3, 5, 8), floats(6)),
    "padded pool": (lambda x: nn.avg_pool(x, (3, 3), (1, 1), "SAME"), floats(1, 6, 6, 4)),
    "softmaxes": (lambda x, v: (jax.nn.log_softmax(x), jax.nn.softmax(v)), floats(3, 8), floats(9)),
    "extremes": (lambda x: (x.argmin(0), *jax.lax.top_k(x, 3)), floats(5, 8)),
    "gathers": (lambda x, i: (x[:, ints(3, 1, 1)], (i > 0).cumsum()), floats(2, 5, 8), ints(1, 0, 2)),
    "normalized image": (lambda x: stem((x - 1) / np.float32([0.2, 0.3, 0.4])), floats(1, 8, 8, 3)),
    "three channels": (
        lambda x: [stem(1 + y) for y in (x / (x + 9), jnp.log(x * x), jax.lax.rsqrt(x * x), (x * x) ** -0.3)],
        floats(1, 8, 8, 3),
    ),
    "running sums": (lambda x: [y.cumsum(axis) for y in (x, x[0]) for axis in range(y.ndim)], floats(3, 5, 6)),
    "angles": (lambda x: (jnp.sin(x), jnp.cos(x * 1024)), floats(5, 8)),
}


@needs_chromium
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "decoding step")) for name in CASES]
)
def test_it_runs_wholly_on_the_gpu_and_is_right(name, tmp_path):
    function, *arrays = CASES[name]
    inputs, _ = written(tmp_path, function, *(np.float32(x) if type(x) is float else x for x in arrays), backends="gpu")
    assert error("gpu", tmp_path, function, inputs) < 1e-5
    assert error("litert", tmp_path, function, inputs) < 1e-5


@needs_chromium
@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["gpu", "browser"])
@pytest.mark.parametrize(("mode", "budget"), [("float16", 1e-3), ("dynamic", 0.03), ("int8", 0.05), ("int4", 0.3)])
def test_every_mode_runs(runtime, mode, budget, tmp_path):
    inputs, _ = written(tmp_path, stem, floats(1, 16, 16, 3), mode=mode, backends=runtime)
    assert error(runtime, tmp_path, stem, inputs) < budget


@needs_chromium
@pytest.mark.slow
def test_a_strided_pointwise_convolution_at_8_bits(tmp_path):
    def shortcut(x):
        return nn.Conv(32, (1, 1), 2, use_bias=False).apply({"params": {"kernel": floats(1, 1, 64, 32)}}, x)

    inputs, _ = written(tmp_path, shortcut, floats(1, 5, 4, 64), mode="dynamic", backends="gpu")
    assert error("gpu", tmp_path, shortcut, inputs) < 0.02


@needs_chromium
def test_a_refused_op_is_named_with_its_step(tmp_path):
    def spectrum(x):
        with jax.named_scope("mixer"):
            return jax.lax.fori_loop(0, x[0, 0].astype(int), lambda _, y: y * 2, x) + 1

    written(tmp_path, spectrum, floats(2, 4), backends="gpu")
    with pytest.raises(GateError, match="WHILE from step `mixer/while`"):
        support.started("gpu").load(tmp_path)


def test_by_default_a_static_model_has_rank_4_and_no_shape_arithmetic(tmp_path):
    written(tmp_path, attention, floats(2, 5, 96))
    assert max(len(reading.shape(tensor)) for tensor in reading.read(tmp_path / MAIN_FILE).tensors()) == 4
    assert "SHAPE" not in TFLite().describe(tmp_path).ops


LARGE = {
    "layer norm": lambda x, _: jax.nn.standardize(x * 500),
    "rms norm": lambda x, _: x * 500 * jax.lax.rsqrt(jnp.square(x * 500).mean(-1, keepdims=True) + 1e-6),
    "unit length": lambda x, _: x * 500 / jnp.linalg.norm(x * 500, axis=-1, keepdims=True),
    "selected mask": lambda x, keep: jax.nn.softmax(jnp.where(keep > 0, x, np.finfo("f4").min)),
    "added mask": lambda x, keep: jax.nn.softmax(x + (1 - keep) * -1e30),
}


@pytest.mark.parametrize("name", LARGE)
def test_overflow_is_found_and_an_equal_form_prevents_it(name, tmp_path):
    keep = np.float32([[1] * 8, [1] * 5 + [0] * 3, [0] * 8])
    for precision, fits in (("float32", False), ("float16", True)):
        inputs, examples = written(tmp_path, LARGE[name], floats(3, 8), keep, backends="gpu", gpu_precision=precision)
        assert overflow.check(tmp_path / MAIN_FILE, examples).passed == fits
        assert error("litert", tmp_path, LARGE[name], inputs) < 1e-5
