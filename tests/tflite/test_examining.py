"""The gates that read the file, fed with faulty ones."""

import flatbuffers
import numpy as np
import pytest
import support
from tflite.graphs import FORMAT, TARGET, floats, kernel, parsed, tf, write

from coldchain.core.errors import GateError
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.targets.tflite import flatbuffer

X = floats(4, 128)


def dense(x):
    return tf.nn.relu(x @ kernel(128, 256))


def failures(folder):
    return [(verdict.gate, verdict.detail) for verdict in FORMAT.examine(folder, TARGET) if not verdict.passed]


def spoil(folder, change):
    """Change the model's first int8 activation, and return its name."""
    model = parsed(folder).model
    tensor = next(tensor for tensor in model.subgraphs[0].tensors if tensor.quantization and not tensor.buffer)
    change(tensor.quantization)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    (folder / "model.tflite").unlink()
    (folder / "model.tflite").write_bytes(builder.Output())
    return tensor.name.decode()


@pytest.mark.parametrize("scale", [1.33e36, 1e9 / 255, np.inf, np.nan, 0, -1])
def test_a_bad_scale_is_named_with_its_tensor_and_the_fix(scale, tmp_path):
    write(tmp_path, dense, X, mode="int8")
    assert not failures(tmp_path)
    name = spoil(tmp_path, lambda grid: setattr(grid, "scale", [scale]))
    ((gate, detail),) = failures(tmp_path)
    assert gate == "scales"
    assert f"`{name}` has a scale of {scale:.3g}" in detail and "quantize: dynamic" in detail


@pytest.mark.parametrize(("points", "words"), [([300], "zero point of 300"), ([0, 0], "2 zero points")])
def test_bad_zero_points(points, words, tmp_path):
    write(tmp_path, dense, X, mode="int8")
    spoil(tmp_path, lambda grid: setattr(grid, "zeroPoint", points))
    assert words in failures(tmp_path)[0][1]


@pytest.mark.parametrize("limit", [flatbuffer.FLATBUFFER_LIMIT, 0])
def test_a_file_cut_anywhere_is_refused(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(flatbuffer, "FLATBUFFER_LIMIT", limit)
    write(tmp_path, dense, X)
    whole = (tmp_path / "model.tflite").read_bytes()
    for length in (0, 3, 8, 100, 400, len(whole) // 2, len(whole) - 65):
        (tmp_path / "model.tflite").write_bytes(whole[:length])
        ((gate, detail),) = failures(tmp_path)
        assert gate == "files" and "truncated" in detail


def test_a_missing_or_foreign_file_fails_both_the_gate_and_the_runtime(tmp_path):
    assert failures(tmp_path)[0][0] == "files"
    (tmp_path / "model.tflite").write_text("<html>Not found</html>")
    assert failures(tmp_path)[0][0] == "files"
    with pytest.raises(GateError, match="LiteRT cannot load"):
        support.started("litert").load(tmp_path)


def test_an_oversized_arena_is_found_without_allocating_it(tmp_path):
    def all_pairs(x):
        return tf.reduce_sum(tf.tanh(x[:, None] - x[None, :], name="pairs"), 1)

    write(tmp_path, all_pairs, X[0], shapes=[(None,)])
    (description, nbytes), *_ = FORMAT.largest_tensors(tmp_path, None, {"x0": np.zeros(10**6, "f")})
    assert nbytes == 4 * 10**12 and "float32[1000000, 1000000]" in description


def test_it_describes_the_official_converters_files_too(tmp_path):
    function = tf.function(dense, autograph=False).get_concrete_function(tf.TensorSpec((None, 128), name="rows"))
    (tmp_path / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([function]).convert())
    described = FORMAT.describe(tmp_path)
    assert described.ops == {"FULLY_CONNECTED": 1}
    assert described.weight_bytes == {"float32": 128 * 256 * 4}
    assert described.signatures[DEFAULT_ENTRY].inputs["rows"].shape == ("rows_dim0", 128)
    assert not failures(tmp_path)
    assert FORMAT.largest_tensors(tmp_path, None, {"rows": X})[0][1] == 128 * 256 * 4
