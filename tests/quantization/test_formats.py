"""What the one quantizer does holds in every format."""

import numpy as np
import pytest
import support
from tflite.graphs import floats, graph_of, kernel, tf

from coldchain.core.differences import relative_error
from coldchain.core.records import Example
from coldchain.graph import storage
from coldchain.graph.ir import DEFAULT_ENTRY, Model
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
    format.calibrate(storage.load(stored), runtime, examples(x), tmp_path)
    quantize = rounding.quantize
    monkeypatch.setattr(rounding, "quantize", lambda *given: roundings.append(1) or quantize(*given))
    plan, written = Plan(mode=EIGHT_BITS[runtime], workspace=tmp_path, calibrated=True), []
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        format.write(storage.load(stored), target, plan, folder)
        written.append((folder / format.main_file).read_bytes())
    assert written[0] == written[1]
    assert len(roundings) == 2
