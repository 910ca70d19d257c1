"""The written files: their names and signatures, how stock TF.js loads them, and the gates that read them."""

import json
import re
import subprocess

import numpy as np
import psutil
import pytest
import support

from coldchain.core.errors import GateError
from coldchain.graph import ops
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model, Node
from coldchain.store import blobs
from coldchain.targets.base import Plan
from coldchain.targets.tfjs import TFJS, catalog, packages, shards
from coldchain.targets.tfjs.options import TFJSTarget
from coldchain.targets.web.serving import Site

FORMAT, TARGET = TFJS(), TFJSTarget(format="tfjs")
WEIGHTS = np.random.default_rng(0).normal(size=(2, 200, 100)).astype(np.float32)


def write(model, folder, mode="none", target=TARGET):
    folder.mkdir(exist_ok=True)
    FORMAT.legalize(model)
    FORMAT.write(model, target, Plan(mode=mode), folder)
    return json.loads((folder / "model.json").read_text())


def dense(*weights):
    x = ops.placeholder("float32", (None, 200))
    products = [ops.matmul(x, ops.const(each, name="dense/kernel")) for each in weights]
    return Graph({"x": x}, {"output": ops.concat(products, 1)})


def in_plain_tfjs(folder, script):
    """What `script` returns, given a `model` that `loadGraphModel(url)` has loaded."""
    with Site(packages.SCRIPTS / "webgl.html", {"model": folder}) as site:
        program = f"""
            const load = (part) => require({json.dumps(str(packages.setup()))} + "/tfjs-" + part);
            const tf = load("core");
            load("backend-cpu");
            load("converter").loadGraphModel("{site.url}model/model.json")
              .then(async (model) => {{ {script} }})
              .then((result) => console.log(JSON.stringify(result)));
        """
        result = subprocess.run(["node", "-e", program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr[-500:]
    return json.loads(result.stdout)


def test_plain_tfjs_answers_by_name_whatever_the_outputs_are(tmp_path):
    x, unused, odd = (ops.placeholder("float32", (2,)) for _ in range(3))
    doubled = ops.mul(x, 2.0)
    outputs = {
        "x": doubled,
        "twin": doubled,
        "echo": x,
        "7": ops.const([np.inf, 1], "float32"),
        "a:b é": ops.add(odd, 1),
    }
    model = Model({DEFAULT_ENTRY: Graph({"x": x, "unused": unused, "constructor": odd}, outputs)})
    document = write(model, tmp_path)
    answers = in_plain_tfjs(
        tmp_path,
        """
        const inputs = {x: tf.tensor([1, 2]), unused: tf.zeros([2]), constructor: tf.tensor([5, 6])};
        const read = (named) => Object.fromEntries(Object.entries(named).map(([k, t]) => [k, String(t.arraySync())]));
        const first = model.predict(inputs);
        const answers = [read(first)];
        tf.dispose(first);
        answers.push(read(await model.predictAsync(inputs)));
        return [...answers, read({x: model.execute(inputs, "x"), echo: await model.executeAsync(inputs, "echo")})];
        """,
    )
    expected = {"x": "2,4", "twin": "2,4", "echo": "1,2", "7": "Infinity,1", "a:b é": "6,7"}
    assert answers == [expected, expected, {"x": "2,4", "echo": "1,2"}]
    assert list(document["signature"]["inputs"]) == ["x", "unused", "constructor"]
    assert list(document["signature"]["outputs"]) == list(outputs)


def test_plain_tfjs_loads_a_model_without_weights(tmp_path):
    x = ops.placeholder("float32", (None,))
    write(Model({DEFAULT_ENTRY: Graph({"x": x}, {"output": ops.elementwise("Neg", x)})}), tmp_path)
    assert in_plain_tfjs(tmp_path, "return model.predict(tf.tensor([1, 2])).arraySync();") == [-1, -2]


@pytest.mark.parametrize("mode", ["none", "uint8"])
def test_entry_points_share_shards_and_load_only_what_they_use(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 7001)
    entries = {"model": dense(*WEIGHTS), DEFAULT_ENTRY: dense(WEIGHTS[0]), "../up": dense(WEIGHTS[1])}
    document = write(Model(entries), tmp_path, mode)
    assert {file.name for file in tmp_path.glob("*.json")} == {"model.json", "model_.json", "___up.json"}
    stored = sum(file.stat().st_size for file in tmp_path.glob("*.bin"))
    assert stored < 1.05 * WEIGHTS.size * FORMAT.modes[mode] / 8
    loaded = sum((tmp_path / name).stat().st_size for group in document["weightsManifest"] for name in group["paths"])
    assert loaded < 0.51 * stored

    runtime, x = support.started("wasm"), np.ones((3, 200), np.float32)
    runtime.load(tmp_path)
    for entry, used in {"model": np.hstack(WEIGHTS), DEFAULT_ENTRY: WEIGHTS[0], "../up": WEIGHTS[1]}.items():
        got = runtime.call(entry, {"x": x}).outputs["output"]
        np.testing.assert_allclose(got, x @ used, atol=0.5 if mode == "uint8" else 1e-4)
    assert list(FORMAT.describe(tmp_path).signatures) == [DEFAULT_ENTRY, "model", "../up"]


@pytest.mark.usefixtures("browser_installed")
def test_a_browser_loads_more_shards_than_it_has_connections(tmp_path):
    table, ids = np.arange(2**23, dtype=np.float32).reshape(-1, 64), ops.placeholder("int32", (1,))
    write(Model({DEFAULT_ENTRY: Graph({"ids": ids}, {"row": ops.gather(ops.const(table), ids)})}), tmp_path)
    assert len(list(tmp_path.glob("*.bin"))) > 6
    runtime = support.started("webgl")
    runtime.load(tmp_path)
    assert (runtime.call(DEFAULT_ENTRY, {"ids": np.int32([130_000])}).outputs["row"] == table[130_000]).all()
    assert "--type=gpu-process" in " ".join(psutil.Process(runtime.pid).cmdline())


def test_writing_again_gives_the_same_bytes(tmp_path):
    model = Model({DEFAULT_ENTRY: dense(*WEIGHTS)})
    written = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        write(model, folder, "uint8")
        written.append({file.name: file.read_bytes() for file in folder.iterdir()})
    assert written[0] == written[1]


@pytest.mark.parametrize("from_file", [False, True])
def test_lookup_tables_are_filled_by_the_initializer(from_file, backend, tmp_path):
    def table():
        return ops.emit("HashTableV2", [], "resource", (), shared_name="words", key_dtype="string", value_dtype="int64")

    path = ops.placeholder("string", ())
    keys, ids = ops.const([b"cat", "né".encode(), b"Dog"], "string"), ops.const([0, 1, 2], "int64")
    fill = (
        Node("InitializeTableFromTextFileV2", [table(), path], [], {"key_index": -2, "value_index": -1})
        if from_file
        else Node("LookupTableImportV2", [table(), keys, ids], [])
    )
    words = ops.placeholder("string", (None, 2))
    found = ops.emit("LookupTableFindV2", [table(), words, ops.const(-1, "int64")], "int64", (None, 2))
    assets = {"vocabulary.txt": blobs.put_bytes("cat\r\nné\nDog\n".encode())}
    graph = Graph({"words": words}, {"ids": found, "same": words})
    write(Model({DEFAULT_ENTRY: graph}, Graph({"vocabulary.txt": path}, {}, [fill]), assets), tmp_path)

    runtime, given = support.started(backend), np.array([[b"Dog", b"dog"], ["né".encode(), b"cat"]], object)
    runtime.load(tmp_path)
    for _ in range(2):
        outputs = runtime.call(DEFAULT_ENTRY, {"words": given}).outputs
        assert outputs["ids"].tolist() == [[2, -1], [1, 0]]
        assert outputs["same"].tolist() == given.tolist()


def failures(folder):
    return {verdict.gate: verdict.detail for verdict in FORMAT.examine(folder, TARGET) if not verdict.passed}


def test_examine_finds_damaged_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    write(Model({DEFAULT_ENTRY: dense(*WEIGHTS)}), tmp_path)
    assert failures(tmp_path) == {}
    shard = tmp_path / "group1-shard2.bin"
    shard.write_bytes(shard.read_bytes()[:-4])
    assert "group1-shard2.bin is truncated" in failures(tmp_path)["files"]
    with pytest.raises(GateError, match="4 bytes are still expected"):
        support.started("wasm").load(tmp_path)
    shard.unlink()
    assert "group1-shard2.bin is missing" in failures(tmp_path)["files"]


@pytest.mark.parametrize(("scale", "gate"), [(1.33e36, "scales"), (0, "scales"), (float("inf"), "files")])
def test_examine_finds_insane_scales(scale, gate, tmp_path):
    document = write(Model({DEFAULT_ENTRY: dense(WEIGHTS[0])}), tmp_path, "uint8")
    assert failures(tmp_path) == {}
    document["weightsManifest"][0]["weights"][0]["quantization"]["scale"] = scale
    (tmp_path / "model.json").write_text(json.dumps(document))
    assert ("dense/kernel" if gate == "scales" else "Infinity is not JSON") in failures(tmp_path)[gate]


def test_describes_a_model_and_its_oldest_runtime(tmp_path):
    graph = dense(WEIGHTS[0])
    write(Model({DEFAULT_ENTRY: graph}), tmp_path, "float16")
    description = FORMAT.describe(tmp_path)
    assert description.weight_bytes == {"float16": 40_000}
    assert description.ops["MatMul"] == 1
    assert description.signatures[DEFAULT_ENTRY].inputs["x"].shape == ("?", 200)
    assert FORMAT.oldest_runtime(tmp_path) == "TensorFlow.js 4.2"
    graph.outputs["output"] = ops.elementwise("Erf", graph.outputs["output"])
    write(Model({DEFAULT_ENTRY: graph}), tmp_path)
    assert FORMAT.oldest_runtime(tmp_path) == "TensorFlow.js 4.6"


def test_our_ops_and_attributes_are_in_the_official_op_list():
    bundle = (packages.setup() / "tfjs-converter" / "index.js").read_text()
    definitions = {part.partition('"')[0]: part[:2000] for part in bundle.split('tfOpName:"')[1:]}
    for op, attributes in catalog.ATTRIBUTES.items():
        assert set(attributes) <= set(re.findall(r'tf(?:Deprecated)?Name:"(\w+)"', definitions[op])), op


@pytest.mark.parametrize("mode", ["none", "float16", "uint16", "uint8"])
def test_the_official_package_reads_our_weights_and_writes_our_graph(mode, tmp_path):
    pytest.importorskip("tensorflowjs")
    from tensorflowjs import read_weights
    from tensorflowjs.converters import tf_saved_model_conversion_v2 as converter

    manifest = write(Model({DEFAULT_ENTRY: dense(WEIGHTS[0])}), tmp_path / "ours", mode)["weightsManifest"]
    kernel, *factors = (each["data"] for each in read_weights.read_weights(manifest, str(tmp_path / "ours"), True))
    np.testing.assert_allclose(kernel * (factors or [1])[0], WEIGHTS[0], atol=0.02)
    graph_def = converter.tf.compat.v1.GraphDef(node=[{"op": op} for op in catalog.ATTRIBUTES])
    assert not converter.validate(graph_def, skip_op_check=False, strip_debug_ops=False)

    official = TFJSTarget(format="tfjs", writer="tensorflowjs")
    document = write(Model({DEFAULT_ENTRY: dense(WEIGHTS[0])}), tmp_path / "theirs", mode, official)
    assert "TensorFlow.js Converter" in document["convertedBy"]
    got = in_plain_tfjs(tmp_path / "theirs", "return model.predict({x: tf.ones([1, 200])}).arraySync();")
    np.testing.assert_allclose(got[0], WEIGHTS[0].sum(0), atol=0.6 if mode == "uint8" else 0.02)
