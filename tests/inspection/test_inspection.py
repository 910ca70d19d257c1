import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import support

from coldchain.cli.inspect import lines
from coldchain.core.errors import ColdchainError
from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model
from coldchain.pipeline.inspection import inspect
from coldchain.tensorflow.startup import import_tensorflow

KERNEL = np.random.default_rng(0).normal(size=(64, 32)).astype("float32")


def dense():
    x = ops.placeholder("float32", (None, 64), "x")
    return Model({"serving_default": Graph({"x": x}, {"scores": ops.matmul(x, ops.const(KERNEL, name="kernel"))})})


def test_a_checkpoint_shows_its_tree(tmp_path):
    np.savez(tmp_path / "small.npz", **{"params/dense/kernel": KERNEL, "step": np.int32(7)})
    found = inspect(str(tmp_path / "small.npz"))
    assert found.weight_bytes == {"float32": KERNEL.nbytes, "int32": 4}
    assert "  params/dense/kernel  float32 [64, 32]" in lines(found)

    np.savez(tmp_path / "deep.npz", **{f"params/layer_{i // 50}/w{i}": np.zeros(3) for i in range(200)})
    assert "  params/layer_1  50 tensors, 150 numbers" in lines(inspect(str(tmp_path / "deep.npz")))


@pytest.mark.parametrize(
    ("runtime", "mode", "file", "stored", "op"),
    [
        ("litert", "dynamic", "model.tflite", "int8", "FULLY_CONNECTED"),
        ("wasm", "uint8", "model.json", "uint8", "MatMul"),
    ],
)
def test_a_converted_model_by_its_folder_or_its_file(tmp_path, runtime, mode, file, stored, op):
    support.write_model(dense(), runtime, tmp_path, mode)
    found = inspect(str(tmp_path))
    assert found == inspect(str(tmp_path / file))
    assert found.weight_bytes[stored] == KERNEL.size and any(op in name for name in found.ops)
    assert list(found.signatures["serving_default"].outputs) == ["scores"]
    assert not any(found.obstacles.values())


def test_a_tfjs_model_on_a_web_server(tmp_path):
    support.write_model(dense(), "wasm", tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert inspect(f"http://127.0.0.1:{server.server_port}/model.json") == inspect(str(tmp_path))
        finally:
            server.shutdown()


def test_a_saved_model_shows_what_each_target_lacks_without_noise(tmp_path):
    import_tensorflow()
    import tensorflow as tf

    shout = tf.function(tf.strings.upper).get_concrete_function(tf.TensorSpec([None], tf.string, "words"))
    tf.saved_model.save(tf.Module(), str(tmp_path), shout)
    result = support.cli("inspect", tmp_path / "saved_model.pb", "--json", TF_CPP_MIN_LOG_LEVEL=0)
    assert (result.returncode, result.stderr) == (0, "")
    found = json.loads(result.stdout)
    assert found["signatures"]["serving_default"]["inputs"]["words"]["dtype"] == "string"
    assert found["ops"]["StringUpper"] == 1
    assert [name for name, reasons in found["obstacles"].items() if "StringUpper" in str(reasons)] == ["tfjs", "tflite"]


def test_a_keras_model_and_its_release(tmp_path):
    import keras

    keras.Sequential([keras.Input((64,), name="x"), keras.layers.Dense(32)]).save(tmp_path / "model.keras")
    found = inspect(str(tmp_path / "model.keras"))
    assert (found.kind, found.weight_bytes, found.ops["MatMul"]) == ("Keras model", {"float32": 65 * 32 * 4}, 1)

    config = {"name": "dense", "source": {"keras": "model.keras"}, "publish": {"to": "out"}}
    targets = {"served": {"format": "saved_model", "quantize": "int8"}}
    (tmp_path / "dense.yaml").write_text(json.dumps(config | {"targets": targets}))
    [released] = support.run_json(tmp_path / "dense.yaml")
    live = inspect(str(tmp_path / "out/dense"))
    assert live == inspect(str(tmp_path / "out/dense" / released["release"]))
    assert any(line.split()[:3] == ["served", "saved_model", "int8"] for line in lines(live))


def test_what_is_no_model_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("These are not the weights of any model.")
    with pytest.raises(ColdchainError, match="known format"):
        inspect(str(tmp_path / "notes.txt"))
    with pytest.raises(ColdchainError, match="does not exist"):
        inspect(str(tmp_path / "missing"))
