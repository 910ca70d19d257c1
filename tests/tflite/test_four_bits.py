"""Four-bit layers mean what the float ones do, and stay on XNNPACK."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from tflite.graphs import FORMAT, error, floats, kernel, op_counts, parsed, size, tf, write


def on_the_grid(*shape):
    """Weights that 4 bits hold exactly, so that only the inputs' rounding is left."""
    codes = np.random.default_rng(shape).integers(-7, 8, shape)
    codes.reshape(-1, shape[-1])[::2] = (
        7 * np.random.default_rng(0).choice([-1, 1], (codes.size // shape[-1] + 1) // 2)[:, None]
    )
    return np.float32(codes / 64)


def scales_verdict(folder):
    return FORMAT.examine(folder, FORMAT.options(format="tflite"))[1]


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_unfolds_with_any_window_stride_dilation_and_padding(seed, tmp_path):
    rng = np.random.default_rng(seed)
    weights = on_the_grid(*map(int, rng.integers(1, 6, 2)), 32, 40)
    steps = {"strides": 1, ("strides", "dilations")[seed % 2]: rng.integers(1, 4, 2).tolist()}

    def function(x):
        return tf.nn.relu(tf.nn.conv2d(x, weights, padding=("SAME", "VALID")[seed % 3 == 0], **steps) + floats(40))

    x = floats(3, *map(int, rng.integers(13, 17, 2)), 32)
    write(tmp_path, function, x, shapes=[(None, *x.shape[1:])], mode="int4")
    assert "CONV_2D" not in op_counts(tmp_path)
    assert error(tmp_path, function, x) < 0.015


@pytest.mark.parametrize(("inputs", "bits"), [(256, 4.5), (250, 4), (251, 8)])
def test_dense_layers_take_the_fewest_bits_that_xnnpack_runs(inputs, bits, tmp_path):
    def function(x):
        return x @ kernel(inputs, 512)

    x = floats(8, inputs)
    write(tmp_path, function, x, mode="int4")
    assert 0 < size(tmp_path) - inputs * 512 * bits / 8 < 10_000
    assert error(tmp_path, function, x) < (0.13 if bits < 8 else 0.02)
    assert f"1 in int{int(bits)} with dynamic ranges" in scales_verdict(tmp_path).detail
    interpreter = Interpreter(str(tmp_path / "model.tflite"))
    interpreter.allocate_tensors()
    assert interpreter._get_ops_details()[-1]["op_name"] == "DELEGATE"


@pytest.mark.parametrize("ids", [np.int32(7), np.int64([3, 499]), np.int32([[1, 2, 3], [4, 5, 0]])], ids=str)
def test_a_table_in_blocks_is_looked_up_by_ids_of_any_shape(ids, tmp_path):
    table = floats(500, 64) * np.geomspace(0.01, 10, 500, dtype="f")[:, None]
    table[0] = 0

    def function(ids):
        return tf.gather(table, ids)

    write(tmp_path, function, ids, shapes=[(None,) * ids.ndim], mode="int4")
    assert size(tmp_path) < table.nbytes / 6
    assert error(tmp_path, function, ids) < 0.11


def test_a_layer_that_ignores_masked_inputs_keeps_ignoring_them(tmp_path):
    weights, seen = kernel(128, 512) * np.float32(np.arange(128) < 100)[:, None], floats(300, 4) @ floats(4, 128)

    def function(x, keep):
        return tf.where(keep > 0, x, -1e9) @ weights

    write(tmp_path, function, seen, np.ones(128, "f"), mode="int4", examples=[(seen, np.ones(128, "f"))], effort=2)
    assert error(tmp_path, function, seen, np.float32(np.arange(128) < 100)) < 0.02


def test_the_gate_finds_a_bad_block_scale(tmp_path):
    write(tmp_path, lambda x: x @ kernel(64, 64), floats(1, 64), mode="int4")
    file, path = parsed(tmp_path), tmp_path / "model.tflite"
    (scales,) = (
        bytes(file.model.buffers[each.buffer].data) for each in file.tensors() if each.name.startswith(b"scales")
    )
    path.write_bytes(path.read_bytes().replace(scales, bytes(2) + scales[2:]))
    verdict = scales_verdict(tmp_path)
    assert not verdict.passed and "a block with a scale of 0" in verdict.detail
