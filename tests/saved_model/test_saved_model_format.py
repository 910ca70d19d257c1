import os
import subprocess
import sys

import numpy as np
import pytest
import support

from coldchain.core.errors import GateError, UnsupportedError
from coldchain.core.records import Signature, TensorSpec, Traced
from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model, Node

FORMAT = support.format_of("tensorflow")
RNG = np.random.default_rng(0)
TABLE = (RNG.normal(size=(600, 64)) * RNG.lognormal(size=(600, 1))).astype("float32")
KERNEL = (RNG.normal(size=(64, 300)) * RNG.lognormal(size=300)).astype("float32")
SQUARE = (RNG.normal(size=(160, 160)) / 13).astype("float32")
IDS = np.array([[3, 599, 0], [7, 7, 20]], "int32")


def model_of(inputs, outputs):
    return Model({"serving_default": Graph(inputs, outputs)})


def embed_and_project():
    ids = ops.placeholder("int32", (None, 3), "ids")
    rows = ops.reshape(ops.gather(ops.const(TABLE, name="table"), ids), [-1, 64])
    return Graph({"ids": ids}, {"output": ops.matmul(rows, ops.const(KERNEL, name="kernel"))})


def three_steps():
    """x -> tanh(x @ SQUARE), in a loop that holds its weight."""

    def arguments():
        return {"i": ops.placeholder("int32", ()), "x": ops.placeholder("float32", (2, 160))}

    asked, given = arguments(), arguments()
    step = ops.elementwise("Tanh", ops.matmul(given["x"], ops.const(SQUARE, name="square")))
    functions = {
        "cond": Graph(asked, {"go": ops.elementwise("Less", asked["i"], 3)}),
        "body": Graph(given, {"i": ops.add(given["i"], 1), "x": step}),
    }
    x = ops.placeholder("float32", (2, 160), "x")
    loop = Node("StatelessWhile", [ops.const(0, "int32"), x], [("int32", ()), ("float32", (2, 160))], functions)
    return model_of({"x": x}, {"output": loop.outputs[1]})


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def call(folder, inputs, entry="serving_default"):
    runtime = support.started("tensorflow")
    runtime.load(folder)
    return runtime.call(entry, inputs).outputs


@pytest.fixture(params=["constants", "variables"])
def storage(request, monkeypatch):
    support.started("tensorflow")
    if request.param == "variables":
        monkeypatch.setattr("coldchain.targets.saved_model.writing.INLINE_LIMITS", {"constants": 0, "variables": 0})
        monkeypatch.setattr("coldchain.targets.saved_model.variables.SHARD_BYTES", 1)
        monkeypatch.setattr("coldchain.graph.ops.LARGE_BYTES", 16 * 1024)
    return request.param


@pytest.mark.parametrize(("mode", "width", "budget"), [("none", 4, 1e-6), ("float16", 2, 1e-3), ("int8", 1, 2e-2)])
def test_entry_points_share_weights_in_the_same_bytes_every_time(tmp_path, storage, mode, width, budget):
    model = Model({"serving_default": embed_and_project(), "again": embed_and_project()})
    for name in "ab":
        (tmp_path / name).mkdir()
        support.write_model(model, "tensorflow", tmp_path / name, mode)
    files = files_of(tmp_path / "a")
    assert files == files_of(tmp_path / "b")
    assert ("variables/variables.index" in files) == (storage == "variables")
    assert sum(map(len, files.values())) < (TABLE.size + KERNEL.size) * width + 10_000
    assert all(verdict.passed for verdict in FORMAT.examine(tmp_path / "a", None))
    for entry in model.entries:
        assert error(call(tmp_path / "a", {"ids": IDS}, entry)["output"], TABLE[IDS].reshape(-1, 64) @ KERNEL) < budget


@pytest.mark.parametrize(("mode", "budget"), [("none", 1e-5), ("int8", 3e-2)])
def test_a_loop_is_handed_its_weights(storage, mode, budget):
    want = x = RNG.normal(size=(2, 160)).astype("float32")
    for _ in range(3):
        want = np.tanh(want @ SQUARE)
    assert error(support.run_model(three_steps(), {"x": x}, "tensorflow", mode)["output"], want) < budget


def test_a_session_loads_it_as_a_server_does(tmp_path, storage):
    import tensorflow as tf

    support.write_model(Model({"serving_default": embed_and_project()}), "tensorflow", tmp_path)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        signature = meta_graph.signature_def["serving_default"]
        got = session.run(signature.outputs["output"].name, {signature.inputs["ids"].name: IDS})
    assert error(got, TABLE[IDS].reshape(-1, 64) @ KERNEL) < 1e-6
    assert not meta_graph.HasField("object_graph_def")


@pytest.mark.parametrize(
    ("options", "has_variables"),
    [
        ({}, True),
        ({"weights": "constants"}, False),
    ],
)
def test_large_weights_become_variables_by_default(tmp_path, options, has_variables):
    x = ops.placeholder("float32", (1, 1500))
    kernel = ops.const(RNG.standard_normal((1500, 1500), "float32"))
    support.write_model(model_of({"x": x}, {"y": ops.matmul(x, kernel)}), "tensorflow", tmp_path, **options)
    assert (tmp_path / "variables").exists() == has_variables


def test_ranks_above_the_kernels_limits():
    a, b = (RNG.normal(size=shape).astype("float32") for shape in ((2, 1) * 4, (1, 2) * 4))
    x = ops.placeholder("float32", a.shape)
    got = support.run_model(model_of({"x": x}, {"y": ops.mul(x, b)}), {"x": a}, "tensorflow")
    np.testing.assert_array_equal(got["y"], a * b)


CALL = """
import sys, numpy as np, tensorflow as tf
outputs = tf.saved_model.load("model").signatures["serving_default"](x=np.load("x.npy"))
np.savez("y.npz", **outputs)
"""


def called_with_onednn(onednn, folder, given):
    """TensorFlow decides on oneDNN as it starts, so this takes a process."""
    np.save(folder / "x.npy", given)
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn}
    subprocess.run([sys.executable, "-c", CALL], cwd=folder, env=environment, check=True)
    with np.load(folder / "y.npz") as outputs:
        return dict(outputs)


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_a_bias_may_be_a_row_on_processors_that_get_onednn(tmp_path, onednn):
    given, kernel = RNG.normal(size=(5, 3)).astype("float32"), SQUARE[:3, :3]
    x, row = ops.placeholder("float32", (None, 3), "x"), ops.const(SQUARE[3:4, :3])
    mean = ops.reduce("Mean", x, [0], keep_dims=True)
    outputs = {
        "constant": ops.add(ops.matmul(x, ops.const(kernel)), row),
        "computed": ops.elementwise("Relu", ops.add(mean, ops.matmul(x, ops.const(kernel.T)))),
        "transposed": ops.add(ops.matmul(x, ops.elementwise("Tanh", x), transpose_a=True), row),
    }
    (tmp_path / "model").mkdir()
    support.write_model(model_of({"x": x}, outputs), "tensorflow", tmp_path / "model")
    got = called_with_onednn(onednn, tmp_path, given)
    assert error(got["constant"], given @ kernel + SQUARE[3, :3]) < 1e-6
    assert error(got["computed"], np.maximum(given.mean(0) + given @ kernel.T, 0)) < 1e-6
    assert error(got["transposed"], given.T @ np.tanh(given) + SQUARE[3, :3]) < 1e-6


@pytest.mark.parametrize("onednn", ["0", "1"])
def test_softmax_is_the_same_on_processors_that_get_onednn(tmp_path, onednn):
    given = RNG.normal(size=(2, 2, 2, 1, 3, 4)).astype("float32")
    given[0, 0, 0, 0, :2, 1] = np.nan, np.inf
    x = ops.placeholder("float32", given.shape, "x")
    attended = ops.matmul(ops.elementwise("Softmax", ops.reshape(x, [-1, 4])), ops.const(SQUARE[:4, :4]))
    (folder := tmp_path / "model").mkdir()
    outputs = {"alone": ops.elementwise("Softmax", x), "attended": attended}
    support.write_model(model_of({"x": x}, outputs), "tensorflow", folder)
    assert FORMAT.describe(folder).ops["Sum"] == 1

    got = called_with_onednn(onednn, tmp_path, given)
    with np.errstate(invalid="ignore"):
        exponential = np.exp(given - given.max(-1, keepdims=True))
        want = exponential / exponential.sum(-1, keepdims=True)
        np.testing.assert_allclose(got["alone"], want, 1e-5)
        np.testing.assert_allclose(got["attended"], want.reshape(-1, 4) @ SQUARE[:4, :4], atol=1e-6)


def test_a_keyword_as_an_input_name_is_refused_early():
    inputs = {"class": TensorSpec(dtype="int32", shape=())}
    traced = Traced(digest="", signatures={"f": Signature(inputs=inputs, outputs={})}, examples=[], weight_bytes=0)
    with pytest.raises(UnsupportedError, match="'class'"):
        FORMAT.check(None, traced)


def test_an_embedding_is_gathered_before_it_is_widened(tmp_path):
    layers = support.write_model(
        Model({"serving_default": embed_and_project()}), "tensorflow", tmp_path, "int8", bits={"kernel": 32}
    )
    from coldchain.targets.saved_model.reading import serving_graph

    nodes = {node.name: node for node in serving_graph(tmp_path).graph_def.node}
    assert [nodes[node.input[0].split(":")[0]].op for node in nodes.values() if node.op == "Cast"] == ["GatherV2"]
    assert sorted(layer.name for layer in layers) == ["kernel", "table"]
    assert FORMAT.describe(tmp_path).weight_bytes["int8"] == TABLE.size


@pytest.mark.parametrize("mode", ["float16", "int8"])
@pytest.mark.parametrize("sentinel", [-np.inf, -1e9])
def test_masks_and_integers_are_exact(mode, sentinel):
    mask = np.triu(np.full((64, 64), sentinel, "float32"), 1)
    counts = RNG.integers(2**30, size=(64, 64), dtype="int32")
    x, n = ops.placeholder("float32", (64,)), ops.placeholder("int32", ())
    model = model_of({"x": x, "n": n}, {"masked": ops.add(x, mask), "counted": ops.add(n, counts)})
    got = support.run_model(model, {"x": np.ones(64, "float32"), "n": np.array(1, "int32")}, "tensorflow", mode)
    np.testing.assert_array_equal(got["masked"], mask + 1)
    np.testing.assert_array_equal(got["counted"], counts + 1)


def test_a_bfloat16_weight_keeps_its_size(tmp_path):
    x, narrow = ops.placeholder("float32", (1, 600)), TABLE.astype("bfloat16")
    support.write_model(
        model_of({"x": x}, {"y": ops.matmul(x, ops.cast(ops.const(narrow), "float32"))}), "tensorflow", tmp_path
    )
    assert FORMAT.describe(tmp_path).weight_bytes["bfloat16"] == narrow.nbytes
    np.testing.assert_array_equal(
        call(tmp_path, {"x": np.eye(1, 600, dtype="float32")})["y"], narrow[:1].astype("float32")
    )


def test_inputs_may_be_unused_or_returned_and_outputs_constant():
    inputs = {name: ops.placeholder("float32", (2,), name) for name in ("x", "X", "unused", "a.b")}
    outputs = {"x": inputs["X"], "same": inputs["X"], "other": inputs["a.b"], "fixed": ops.const([1, 2], "int32")}
    arrays = {name: np.full(2, index, "float32") for index, name in enumerate(inputs)}
    got = support.run_model(model_of(inputs, outputs), arrays, "tensorflow")
    assert {name: out.tolist() for name, out in got.items()} == {
        "x": [1, 1],
        "same": [1, 1],
        "other": [3, 3],
        "fixed": [1, 2],
    }


def test_grappler_changes_no_answer_when_the_model_is_loaded():
    x, y = ops.placeholder("float32", (4,)), ops.placeholder("float32", (3,))
    axis = ops.const(0, "int32")
    outputs = {
        "argmin": ops.emit("ArgMin", [ops.elementwise("Relu", x), axis], "int32", ()),
        "argmax": ops.emit("ArgMax", [ops.elementwise("Tanh", x), axis], "int32", ()),
        "times_zero": ops.mul(y, 0.0),
        "not_less": ops.elementwise("LogicalNot", ops.elementwise("Less", y, 2.0)),
    }
    inputs = {"x": np.array([-1, -2, 30, 40], "float32"), "y": np.array([np.inf, np.nan, 1], "float32")}
    got = support.run_model(model_of({"x": x, "y": y}, outputs), inputs, "tensorflow")
    assert (got["argmin"], got["argmax"], got["not_less"].tolist()) == (0, 2, [True, True, False])
    np.testing.assert_array_equal(got["times_zero"], [np.nan, np.nan, 0])


def test_a_truncated_file_fails_the_gate_and_the_loader(tmp_path, storage):
    support.write_model(Model({"serving_default": embed_and_project()}), "tensorflow", tmp_path)
    largest = max((file for file in tmp_path.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:50_000])
    assert [(verdict.gate, verdict.passed) for verdict in FORMAT.examine(tmp_path, None)] == [("files", False)]
    with pytest.raises(GateError, match="does not load"):
        call(tmp_path, {"ids": IDS})


def test_an_absurd_scale_fails_the_gate(tmp_path):
    support.write_model(Model({"serving_default": embed_and_project()}), "tensorflow", tmp_path, "int8")
    file, scale = tmp_path / "saved_model.pb", np.abs(KERNEL[:, 0]).max() / 127
    file.write_bytes(file.read_bytes().replace(scale.tobytes(), np.float32(1.33e36).tobytes()))
    [failed] = [verdict for verdict in FORMAT.examine(tmp_path, None) if not verdict.passed]
    assert "kernel" in failed.detail and "1.33e+36" in failed.detail
