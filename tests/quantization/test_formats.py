"""What the one quantizer does holds in every format."""

import numpy as np
import pytest
import support
from tflite.graphs import error, floats, graph_of, kernel, tf, write

from coldchain.core.differences import relative_error
from coldchain.core.records import Example
from coldchain.graph import storage
from coldchain.graph.ir import DEFAULT_ENTRY, Model
from coldchain.quantization import rounding, statistics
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
    support.calibrate(stored, target, runtime, examples(x), plan)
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
    support.calibrate(stored, target, "litert", examples(x), plan)
    shares = [
        format.survey(storage.load(stored), target, plan.model_copy(update={"share": (at, 2)}), ()) for at in (0, 1)
    ]
    assert [len(share) for share in shares] == [2, 2]
    monkeypatch.delattr(rounding, "by_channel")
    layers = format.write(storage.load(stored), target, plan, tmp_path)
    assert {layer.name for layer in layers} == shares[0].keys() | shares[1].keys()


def rows_seen(tmp_path, name, x, effort):
    """The input rows of each layer of a small TF.js model with fused ops, as calibration leaves them."""

    def function(x):
        x = tf.nn.relu6(tf.nn.conv2d(x, kernel(3, 3, 16, 16), 1, "SAME") + floats(16))
        return tf.nn.relu(tf.reshape(x, [-1, 16]) @ kernel(16, 96) + floats(96)) @ kernel(96, 16)

    format, model = support.format_of("wasm"), support.optimized(Model({DEFAULT_ENTRY: graph_of(function, [x])}))
    format.legalize(model)
    assert {"_FusedConv2D", "_FusedMatMul"} <= {node.op for node in model.all_nodes()}
    (folder := tmp_path / name).mkdir()
    plan = Plan(workspace=folder, effort=effort)
    support.calibrate(storage.save(model), format.options(format="tfjs"), "wasm", examples(x), plan)
    halves = {file.name: np.fromfile(file, np.uint16) for file in folder.glob("rows_*")}
    return {name: (each.astype(np.uint32) << 16).view(np.float32) for name, each in halves.items()}


def test_litert_measures_what_tfjs_would_and_tfjs_does_it_where_litert_cannot(tmp_path, monkeypatch):
    x = floats(1, 6, 6, 16)
    with monkeypatch.context() as patch:
        patch.delattr("coldchain.targets.tfjs.runtime.start")
        in_litert = rows_seen(tmp_path, "litert", x, 1)
    monkeypatch.delattr("coldchain.targets.tflite.legalizing.legalize")
    in_tfjs = rows_seen(tmp_path, "tfjs", x, 1)
    assert len(in_tfjs) == 3
    assert in_litert.keys() == in_tfjs.keys()
    assert all(relative_error(in_litert[name], in_tfjs[name]) < 1e-3 for name in in_tfjs)


@pytest.mark.parametrize(("side", "is_whole"), [(6, True), (32, False)])
def test_statistics_serve_a_higher_effort_only_if_they_kept_every_row(tmp_path, side, is_whole):
    x = floats(1, side, side, 16)
    low, high = rows_seen(tmp_path, "low", x, 1), rows_seen(tmp_path, "high", x, 2)
    assert all(np.array_equal(low[name], high[name]) for name in high) == is_whole
    (reused := tmp_path / "reused").mkdir()
    assert statistics.reuse(tmp_path / "low", reused) == is_whole
    assert {file.name for file in reused.glob("rows_*")} == (high.keys() if is_whole else set())
