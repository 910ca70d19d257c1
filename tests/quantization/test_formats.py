"""What the one quantizer does holds in every format."""

import numpy as np
import pytest
import support
from tflite.graphs import error, floats, graph_of, kernel, tf, write

from coldchain.core.differences import relative_error
from coldchain.core.records import Example, Optimized
from coldchain.graph import storage
from coldchain.graph.ir import DEFAULT_ENTRY, Model
from coldchain.pipeline.precision import measuring
from coldchain.quantization import rounding
from coldchain.quantization.plan import Plan
from coldchain.store.arrays import put_arrays

EIGHT_BITS = {"litert": "dynamic", "wasm": "uint8", "tensorflow": "int8"}


def examples(*arrays):
    return tuple(Example(entry=DEFAULT_ENTRY, inputs=put_arrays({"x0": x})) for x in arrays)


def answer(function, x, runtime, mode=None, **options):
    model = Model({DEFAULT_ENTRY: graph_of(function, [x])})
    return support.run_model(model, {"x0": x}, runtime, mode or EIGHT_BITS[runtime], **options)["y0"]


@pytest.mark.parametrize("runtime", EIGHT_BITS)
def test_rounding_errors_cancel_on_a_smooth_image(runtime):
    weights, x = kernel(3, 3, 4, 64), np.float32(np.ones((1, 3, 3, 1)) * (1 + floats(4) ** 2))
    step = np.abs(weights).max((0, 1, 2)) / 127
    want, nearest = (tf.nn.conv2d(x, each, 1, "VALID").numpy() for each in (weights, np.rint(weights / step) * step))
    got = answer(lambda x: tf.nn.conv2d(x, weights, 1, "VALID"), x, runtime)
    assert relative_error(got, want) < relative_error(nearest, want) / 2


@pytest.mark.parametrize("runtime", EIGHT_BITS)
def test_examples_reveal_the_inputs_that_matter(runtime):
    loudness = np.where(np.arange(256) % 64, 1, 40).astype("f")
    seen, unseen = (floats(2, 16, 256, seed=seed) * loudness for seed in (0, 1))

    def function(x):
        return x @ kernel(256, 128)

    plain, calibrated = (answer(function, unseen, runtime, calibration=each) for each in ((), examples(seen)))
    assert relative_error(calibrated, function(unseen)) < relative_error(plain, function(unseen)) / 1.15


@pytest.mark.parametrize("runtime", EIGHT_BITS)
def test_writes_that_share_a_workspace_round_each_weight_once(runtime, tmp_path, monkeypatch):
    format, x, roundings = support.format_of(runtime), floats(4, 64), []
    model = support.optimized(Model({DEFAULT_ENTRY: graph_of(lambda x: x @ kernel(64, 48) @ kernel(48, 32), [x])}))
    format.legalize(model)
    stored, target = storage.save(model), format.options(format=format.name)
    plan, written = Plan(mode=EIGHT_BITS[runtime], workspace=tmp_path, effort=2), []
    measuring.calibrate(
        Optimized(model=stored, nodes_before=0, nodes_after=0),
        target,
        runtime,
        examples(x),
        plan.workspace,
        plan.effort,
    )
    quantize = rounding.by_channel
    monkeypatch.setattr(rounding, "by_channel", lambda *given: roundings.append(1) or quantize(*given))
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        format.write(storage.load(stored), target, plan, folder)
        written.append((folder / format.main_file).read_bytes())
    assert written[0] == written[1]
    assert len(roundings) == 2


def correlated(*shape, seed):
    """Rows that lie near a few directions, as a trained network's activations do."""
    return floats(*shape[:-1], 8, seed=seed) @ floats(8, shape[-1]) + floats(*shape, seed=seed) / 4


LAYERS = {
    "dense": (lambda x: x @ kernel(128, 256), (4, 32, 128)),
    "convolution": (lambda x: tf.nn.conv2d(x, kernel(3, 3, 32, 64), 2, "SAME"), (2, 10, 10, 32)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("runtime", "mode"), [("litert", "int4"), ("wasm", "uint8"), ("tensorflow", "int8")])
def test_compensation_halves_the_error_on_unseen_inputs(layer, runtime, mode):
    function, shape = LAYERS[layer]
    unseen, *seen = (correlated(*shape, seed=seed) for seed in range(7))
    want = np.asarray(function(unseen))
    plain, compensated = (
        answer(function, unseen, runtime, mode, calibration=examples(*seen), effort=effort) for effort in (0, 2)
    )
    assert relative_error(compensated, want) < relative_error(plain, want) / 2


@pytest.mark.parametrize("rows", [1, 8, 64, 400])
def test_examples_that_teach_nothing_do_no_harm_and_that_is_said(rows, tmp_path):
    def function(x):
        return x @ kernel(256, 256)

    unseen, errors = floats(500, 256, seed=9), []
    for effort in (0, 2):
        seen = [(floats(rows, 256),)]
        (layer,) = write(tmp_path, function, unseen, shapes=[(None, 256)], mode="int4", examples=seen, effort=effort)
        errors.append(error(tmp_path, function, unseen))
    assert layer.rounding == "too few examples"
    assert errors[1] < errors[0] * 1.05


@pytest.mark.parametrize(
    ("spelling", "effort"), [("transposed", 2), ("flag", 1), ("einsum", 0), ("scaled", 0), ("from bfloat16", 0)]
)
@pytest.mark.parametrize(("runtime", "mode"), [*EIGHT_BITS.items(), ("litert", "int4"), ("litert", "float16")])
def test_a_tied_embedding_is_stored_once(runtime, mode, spelling, effort, tmp_path):
    saved = floats(1000, 128) * np.where(np.arange(128) % 32, 1, 12).astype("f") / 30

    def function(ids):
        table = tf.cast(tf.constant(saved, tf.bfloat16), tf.float32) if "bfloat" in spelling else tf.constant(saved)
        x = tf.tanh(tf.gather(table, ids) * 3)
        if spelling == "einsum":
            return tf.einsum("bld,vd->blv", x, table)
        product = tf.matmul(x, table, transpose_b=True) if spelling == "flag" else x @ tf.transpose(table)
        return product / 8 if spelling == "scaled" else product

    unseen, *seen = np.random.default_rng(0).integers(0, 1000, (4, 2, 64), np.int32)
    model = Model({DEFAULT_ENTRY: graph_of(function, [unseen], [(None, None)])})
    assert len(support.write_model(model, runtime, tmp_path, mode, examples(*seen), effort=effort)) == 1
    bits = support.format_of(runtime).modes[mode]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < saved.size * bits / 8 * 1.5
    support.started(runtime).load(tmp_path)
    got = support.started(runtime).call(DEFAULT_ENTRY, {"x0": unseen}).outputs["y0"]
    assert relative_error(got, function(unseen).numpy()) < (0.2 if bits == 4 else 0.02)


def test_shares_of_a_survey_round_all_that_a_write_needs(tmp_path, monkeypatch):
    format, x = support.format_of("litert"), floats(64, 64)
    function = lambda x: (x @ kernel(64, 96) + x @ (kernel(64, 96) + 1)) @ kernel(96, 32) @ kernel(32, 48)  # noqa: E731
    model = support.optimized(Model({DEFAULT_ENTRY: graph_of(function, [x])}))
    format.legalize(model)
    stored, target = storage.save(model), format.options(format=format.name)
    plan = Plan(mode="int4", workspace=tmp_path, effort=2)
    measuring.calibrate(
        Optimized(model=stored, nodes_before=0, nodes_after=0),
        target,
        "litert",
        examples(x),
        plan.workspace,
        plan.effort,
    )
    shares = [
        format.survey(storage.load(stored), target, plan.model_copy(update={"share": (at, 2)}), ()) for at in (0, 1)
    ]
    assert [len(share) for share in shares] == [2, 2]
    monkeypatch.delattr(rounding, "by_channel")
    layers = format.write(storage.load(stored), target, plan, tmp_path)
    assert {layer.name for layer in layers} == shares[0].keys() | shares[1].keys()
