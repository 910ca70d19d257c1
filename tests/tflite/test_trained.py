"""A quantization-aware model keeps the ranges that it was trained with."""

import numpy as np
import pytest
import support
from ai_edge_litert.interpreter import Interpreter
from tflite import graphs
from tflite.graphs import floats, tf

from coldchain.graph.ir import DEFAULT_ENTRY, Model

FIRST, SECOND, X = floats(32, 40) * 0.2, floats(40, 48) * 0.1, floats(16, 32)
quantized = tf.quantization.fake_quant_with_min_max_vars


def model(x):
    hidden = quantized(tf.nn.relu(quantized(x, -4, 4) @ quantized(FIRST, -1, 1, narrow_range=True) + 0.25), 0, 6)
    ends = abs(SECOND).max(0)
    weights = tf.quantization.fake_quant_with_min_max_vars_per_channel(SECOND, -ends, ends, narrow_range=True)
    return quantized(hidden @ weights, -2, 3)


def steps_off(folder):
    running = support.started("litert")
    running.load(folder)
    return abs(running.call(DEFAULT_ENTRY, {"x0": X}).outputs["y0"] - model(X).numpy()).max() / (5 / 255)


def test_trained_ranges_are_the_scales(tmp_path):
    graphs.write(tmp_path, model, X, mode="int8")
    assert graphs.op_counts(tmp_path) == {"QUANTIZE": 1, "FULLY_CONNECTED": 2, "DEQUANTIZE": 1}
    details = Interpreter(str(tmp_path / "model.tflite")).get_tensor_details()
    scales = {tuple(t["shape"]): t["quantization_parameters"]["scales"] for t in details if t["dtype"] == np.int8}
    wanted = {(16, 32): 8 / 255, (40, 32): 1 / 127, (16, 40): 6 / 255, (48, 40): abs(SECOND).max(0) / 127}
    for shape, scale in (wanted | {(16, 48): 5 / 255}).items():
        np.testing.assert_allclose(scales[shape], scale, rtol=1e-5)
    assert steps_off(tmp_path) < 1.01


@pytest.mark.parametrize("runtime", ["litert", "wasm"])
@pytest.mark.parametrize(("bits", "narrow"), [(8, False), (8, True), (4, False)])
def test_in_floats_it_rounds_as_tensorflow_does(runtime, bits, narrow):
    def function(x):
        return quantized(x, -1.1, 2.3, bits, narrow)

    got = support.run_model(Model({DEFAULT_ENTRY: graphs.graph_of(function, [X])}), {"x0": X}, runtime)["y0"]
    np.testing.assert_allclose(got, function(X), atol=1e-6)
