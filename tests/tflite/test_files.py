"""Signatures, shared buffers and the layout of the file."""

import subprocess
import sys
import tracemalloc

import copied
import numpy as np
import pytest
import support
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite.graphs import FORMAT, error, floats, graph_of, kernel, op_counts, parsed, size, tf, write

from coldchain.core.records import Signature, TensorSpec
from coldchain.graph import ops
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model, Node
from coldchain.store import blobs
from coldchain.targets.base import Plan
from coldchain.targets.snippets import Usage
from coldchain.targets.tflite import flatbuffer

X, WEIGHTS = floats(3, 128), kernel(128, 256)


def dense(x):
    return tf.nn.relu(x @ WEIGHTS + floats(256))


def test_outputs_may_be_inputs_constants_or_duplicates_and_unused_inputs_stay(tmp_path):
    def function(x, unused):
        doubled = x * 2
        return x, tf.constant(X), doubled, doubled

    write(tmp_path, function, X, np.int32(1))
    assert error(tmp_path, function, X, np.int32(1)) == 0
    signatures = Interpreter(str(tmp_path / "model.tflite")).get_signature_list()
    assert signatures == {DEFAULT_ENTRY: {"inputs": ["x0", "x1"], "outputs": ["y0", "y1", "y2", "y3"]}}


@pytest.mark.parametrize("mode", ["none", "dynamic", "int8"])
def test_dynamic_dimensions_follow_each_call(mode, tmp_path):
    def function(x):
        heads = tf.reshape(dense(x), [tf.shape(x)[0], tf.shape(x)[1], 8, 32])
        return tf.reduce_mean(tf.transpose(heads, [0, 2, 1, 3]), 2), x

    write(tmp_path, function, floats(16, 32, 128), shapes=[(None, None, 128)], mode=mode)
    assert FORMAT.describe(tmp_path).signatures[DEFAULT_ENTRY].inputs["x0"].shape == ("x0_dim0", "x0_dim1", 128)
    runtime = support.started("litert")
    runtime.load(tmp_path)
    for shape in ((2, 5, 128), (1, 1, 128), (3, 17, 128), (2, 5, 128)):
        got = runtime.call(DEFAULT_ENTRY, {"x0": floats(*shape)}).outputs["y0"]
        np.testing.assert_allclose(got, function(floats(*shape))[0], atol=1e-5 if mode == "none" else 0.1)


@pytest.mark.parametrize("mode", ["none", "dynamic"])
def test_entry_points_share_weights_even_tied_ones(mode, tmp_path):
    table, ids = WEIGHTS.T.copy(), np.int32([[5, 0, 255]])
    entries = {
        "decode": graph_of(lambda x: tf.matmul(x, table, transpose_b=True), [X]),
        DEFAULT_ENTRY: graph_of(lambda ids: tf.gather(table, ids), [ids]),
    }
    support.write_model(Model(entries), "litert", tmp_path, mode)
    assert size(tmp_path) < table.nbytes * (1.05 if mode == "none" else 0.33)
    assert parsed(tmp_path).model.subgraphs[0].name == DEFAULT_ENTRY.encode()
    runtime = support.started("litert")
    runtime.load(tmp_path)
    np.testing.assert_allclose(runtime.call("decode", {"x0": X}).outputs["y0"], X @ table.T, atol=0.05)
    np.testing.assert_allclose(runtime.call(DEFAULT_ENTRY, {"x0": ids}).outputs["y0"], table[ids], atol=0.003)


@pytest.mark.parametrize("mode", ["none", "float16", "dynamic", "int8"])
def test_weights_in_a_loop_are_stored_once_and_quantized(mode, tmp_path):
    def function(x):
        shared, stacked = tf.constant(kernel(128, 128)), tf.constant(floats(4, 128, 128) / 11)
        step = lambda i, x: (i + 1, tf.tanh(x @ shared) @ tf.gather(stacked, i))  # noqa: E731
        return tf.while_loop(lambda i, x: i < 4, step, (0, x))[1]

    write(tmp_path, function, X, mode=mode)
    assert op_counts(tmp_path)["FULLY_CONNECTED"] == 1
    assert size(tmp_path) < 5 * 128 * 128 * FORMAT.modes[mode] / 8 * 1.12
    assert error(tmp_path, function, X) < (1e-5 if mode == "none" else 0.04)


@pytest.mark.parametrize("mode", ["none", "int8"])
def test_data_beyond_the_flatbuffer_limit_follows_it(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(flatbuffer, "FLATBUFFER_LIMIT", 1000)
    write(tmp_path, dense, X, mode=mode)
    assert all(buffer.offset % 64 == 0 < buffer.offset for buffer in parsed(tmp_path).model.buffers[1:-1])
    assert error(tmp_path, dense, X) < (1e-5 if mode == "none" else 0.03)
    assert FORMAT.oldest_runtime(tmp_path) == "TensorFlow Lite 2.14"


@pytest.mark.parametrize("mode", FORMAT.modes)
def test_the_same_model_gives_the_same_bytes(mode, tmp_path):
    written = set()
    for _ in range(2):
        write(tmp_path, dense, X, mode=mode)
        written.add((tmp_path / "model.tflite").read_bytes())
    assert len(written) == 1


def test_tables_from_constants_and_files_need_nothing_beside_the_model(tmp_path):
    def table(name, keys, values):
        return ops.emit("HashTableV2", [], "resource", (), shared_name=name, key_dtype=keys, value_dtype=values)

    def find(table, keys, default):
        return ops.emit("LookupTableFindV2", [table, keys, default], default.dtype, keys.shape)

    path, words = ops.placeholder("string", ()), ops.placeholder("string", (None, 2))
    pairs = [ops.const([2, 0], "int64"), ops.const([0.5, 4], "float32")]
    filling = [
        Node(
            "InitializeTableFromTextFileV2",
            [table("ids", "string", "int64"), path],
            [],
            {"key_index": -2, "value_index": -1},
        ),
        Node("LookupTableImportV2", [table("scores", "int64", "float32"), *pairs], []),
    ]
    ids = find(table("ids", "string", "int64"), words, ops.const(-1, "int64"))
    scores = find(table("scores", "int64", "float32"), ids, ops.const(9, "float32"))
    entry = Graph({"words": words}, {"ids": ids, "scores": scores})
    assets = {"words.txt": blobs.put_bytes(b"ant\r\nbee\ncat\n")}
    model = Model({DEFAULT_ENTRY: entry, "other": entry}, Graph({"words.txt": path}, {}, filling), assets)
    model.entries["other"] = Graph({"words": words}, {"ids": ids})

    FORMAT.legalize(model := support.storage.load(support.storage.save(model)))
    FORMAT.write(model, FORMAT.options(format="tflite"), Plan(), tmp_path)
    runtime = support.started("litert")
    runtime.load(tmp_path)
    given = {"words": np.array([[b"cat", b"ant"], [b"dog", b"bee"]], object)}
    assert runtime.call("other", given).outputs["ids"].tolist() == [[2, 0], [-1, 1]]
    assert runtime.call(DEFAULT_ENTRY, given).outputs["scores"].tolist() == [[0.5, 4], [9, 9]]


def test_the_oldest_runtime_follows_the_ops(tmp_path):
    found = []
    for function, mode in ((dense, "none"), (lambda x: tf.nn.gelu(dense(x)), "float16"), (dense, "dynamic")):
        write(tmp_path, function, X, mode=mode)
        found.append(FORMAT.oldest_runtime(tmp_path).removeprefix("TensorFlow Lite "))
    assert found == ["2.7", "2.9", "2.17"]


@pytest.mark.parametrize("options", [{}, {"mode": "int8", "integer_io": True}])
def test_the_snippet_runs(options, tmp_path):
    write(tmp_path, dense, X, shapes=[(None, 128)], **options)
    signature = Signature(
        inputs={"x0": TensorSpec(dtype="float32", shape=("batch", 128))},
        outputs={"y0": TensorSpec(dtype="float32", shape=("batch", 256))},
    )
    shapes, integers = {DEFAULT_ENTRY: {"x0": [2, 128]}}, options.get("integer_io", False)
    usage = Usage(f"file://{tmp_path.parent}", tmp_path.name, {DEFAULT_ENTRY: signature}, shapes, ["litert"], integers)
    [answer] = copied.in_python(FORMAT.snippets(usage)[0].code)
    runtime = support.started("litert")
    runtime.load(tmp_path)
    np.testing.assert_allclose(answer, runtime.call(DEFAULT_ENTRY, {"x0": np.zeros((2, 128), "f")}).outputs["y0"], 1e-6)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("delegates", ["AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"])
def test_no_op_overwrites_a_tensor_that_is_still_needed(dtype, delegates, tmp_path):
    """Random webs of reshapes and of the ops that LiteRT runs in place."""
    x = np.arange(12, dtype=dtype)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        values = [(ops.placeholder(dtype, x.shape), x)]
        for _ in range(12):
            (a, a_is), (b, b_is) = (values[max(-len(values), -rng.geometric(0.5))] for _ in range(2))
            if rng.random() < 0.45:
                shape = [(12,), (3, 4), (2, 6)][rng.integers(3)]
                values.append((ops.emit("Reshape", [a, ops.vector(shape)], dtype, shape), a_is.reshape(shape)))
            elif a.shape == b.shape:
                values.append((ops.add(a, b), a_is + b_is))
            else:
                values.append((ops.sub(7, a), 7 - a_is))
        total = ops.concat([ops.reshape(value, [12]) for value, _ in values[-3:]], 0)
        FORMAT.legalize(model := Model({DEFAULT_ENTRY: Graph({"x": values[0][0]}, {"y": total})}))
        flatbuffer.save(model, path := tmp_path / f"{seed}.tflite")
        run = Interpreter(str(path), experimental_op_resolver_type=OpResolverType[delegates]).get_signature_runner()
        assert run(x=x)["y"].tolist() == np.concatenate([want.ravel() for _, want in values[-3:]]).tolist(), seed


def test_an_input_of_unknown_rank(tmp_path):
    def function(x):
        return dense(tf.reshape(x, [-1, 128]))

    write(tmp_path, function, X, shapes=[None])
    assert error(tmp_path, function, floats(2, 3, 128)) < 1e-5


@pytest.mark.parametrize("mode", ["none", "float16", "dynamic"])
def test_writing_holds_about_one_tensor(mode, tmp_path):
    x = y = ops.placeholder("float32", (1, 1024))
    weights = ops.const(floats(1024, 1024))
    for layer in range(12):
        y = ops.matmul(y, ops.mul(weights, 1 + layer))
    FORMAT.legalize(model := Model({DEFAULT_ENTRY: Graph({"x": x}, {"y": y})}))
    target = FORMAT.options(format="tflite")
    tracemalloc.start()
    FORMAT.write(model, target, Plan(mode=mode), tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size(tmp_path) > 12 * 2**20
    assert peak < 2.5 * 4 * 2**20


def test_writing_and_running_need_no_tensorflow():
    code = "import sys, coldchain.targets.tflite.writing; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
