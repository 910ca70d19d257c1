import shutil

import numpy as np
import pytest
import support

from coldchain.core.errors import ColdchainError, UnsupportedError

SAVED = {"saved_model": "saved"}
X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
KERNEL = np.arange(8, dtype="float32").reshape(4, 2)


def text(*items):
    return np.array([item if isinstance(item, bytes) else item.encode() for item in items], object)


@pytest.fixture
def save(tf, tmp_path):
    """Saves functions of `x` as signatures of a module with these attributes."""

    def save(signatures, spec=None, **attributes):
        module = tf.Module()
        for name, value in attributes.items():
            setattr(module, name, value)
        specs = spec or [tf.TensorSpec([None, 4], name="x")]
        signatures = signatures if isinstance(signatures, dict) else {"serving_default": signatures}
        concrete = {
            name: tf.function(f, autograph=False).get_concrete_function(*specs) for name, f in signatures.items()
        }
        tf.saved_model.save(module, str(tmp_path / "saved"), concrete)

    return save


@pytest.fixture
def save_v1(tf, tmp_path):
    def save(build):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            inputs, outputs = build(tf.compat.v1)
            session.run(tf.compat.v1.global_variables_initializer())
            tf.compat.v1.saved_model.simple_save(
                session, str(tmp_path / "saved"), inputs, outputs, legacy_init_op=tf.compat.v1.tables_initializer()
            )

    return save


def test_variables_are_frozen_and_every_format_agrees(tf, save, source):
    kernel = tf.Variable(KERNEL)
    save(lambda x: {"scores": tf.nn.softmax(x @ kernel / 8), "total": tf.reduce_sum(x, 1)}, kernel=kernel)
    converted = source(source=SAVED).check("tensorflow", "litert", "wasm")
    assert [node.name for node in converted.model.all_nodes() if node.op == "Variable"] == ["kernel"]
    assert "Variable" not in {node.op for node in support.optimized(converted.model).all_nodes()}
    assert converted.traced.signatures["serving_default"].outputs["scores"].shape == ("batch", 2)


def test_a_ranker_needs_nothing_from_its_source(tf, save, source, tmp_path):
    vocabularies = {"colour": ["red", "green", "blue"], "shade": ["red", "green", "blue"], "size": ["big", "small"]}
    tables, weights = {}, {}
    for index, (name, words) in enumerate({**vocabularies, "unused": ["x"]}.items()):
        (tmp_path / f"{name}.txt").write_text("\n".join(words))
        lines = tf.lookup.TextFileInitializer(str(tmp_path / f"{name}.txt"), tf.string, -2, tf.int64, -1)
        tables[name] = tf.lookup.StaticVocabularyTable(lines, 1)
        weights[name] = tf.Variable(np.arange(1, len(words) + 2, dtype="float32") * 10**index)

    def serve(rows):
        columns = tf.io.parse_example(rows, dict.fromkeys(vocabularies, tf.io.FixedLenFeature([], tf.string, "")))
        return {"score": sum(tf.gather(weights[name], tables[name].lookup(columns[name])) for name in vocabularies)}

    def row(**words):
        features = {name: tf.train.Feature(bytes_list={"value": [word.encode()]}) for name, word in words.items()}
        return tf.train.Example(features={"feature": features}).SerializeToString()

    save(serve, [tf.TensorSpec([None], tf.string, "rows")], tables=tables, weights=weights)
    rows = [row(colour="blue", shade="red", size="small"), row(colour="unseen", size="big")]
    converted = source({"rows": np.array(rows)}, source=SAVED).check()
    for file in tmp_path.glob("*.txt"):
        file.unlink()
    shutil.rmtree(tmp_path / "saved")
    assert converted.run(rows=text(*rows))["score"].tolist() == [213, 144]
    assert len(converted.model.assets) == len(converted.model.initializer.effects) == 2


def test_variables_and_tables_within_loops_and_branches(tf, save, source):
    step, other = tf.Variable([1.0, 2.0, 3.0, 4.0]), tf.Variable(np.ones((5000, 4), "float32"))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], [10.0, 20.0]), 0.5)

    def body(i, x):
        return i + 1, tf.cond(i < 2, lambda: x * step + table.lookup(i), lambda: x - tf.gather(other, i))

    save(lambda x: tf.while_loop(lambda i, _: i < 3, body, (0, x))[1], step=step, other=other, table=table)
    got = source(source=SAVED).check().run(x=X)["output_0"]
    np.testing.assert_allclose(got, (X * step + 10) * step + 19, rtol=1e-6)


@pytest.mark.parametrize("use_resource", [False, True])
def test_tensorflow_1_with_assets_partitions_and_a_training_flag(tf, save_v1, source, tmp_path, use_resource):
    (tmp_path / "words.txt").write_text("a\nb\nc\n")

    def build(v1):
        words = v1.placeholder(tf.string, [None])
        lines = v1.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
        table = v1.get_variable(
            "table",
            [4, 2],
            initializer=v1.random_normal_initializer(),
            partitioner=v1.fixed_size_partitioner(2),
            use_resource=use_resource,
        )
        rows = v1.nn.embedding_lookup(table, v1.lookup.StaticHashTable(lines, 3).lookup(words))
        v1.disable_control_flow_v2()
        try:
            out = v1.cond(v1.placeholder_with_default(False, []), lambda: tf.nn.dropout(rows, 0.5), lambda: rows * 2)
        finally:
            v1.enable_control_flow_v2()
        return {"words": words}, {"rows": out}

    save_v1(build)
    (tmp_path / "words.txt").unlink()
    converted = source({"words": np.array(["c", "unseen", "a", "b"])}, source=SAVED).check()
    assert not {"Switch", "Merge", "RandomUniform"} & {node.op for node in converted.model.all_nodes()}


def test_tensorflow_1_loops_and_loose_placeholders_are_refused(tf, save_v1, source, tmp_path):
    def loop(v1):
        x = v1.placeholder(tf.float32, [2])
        v1.disable_control_flow_v2()
        try:
            return {"x": x}, {"y": v1.while_loop(lambda x: x[0] < 9, lambda x: x * 2, [x])}
        finally:
            v1.enable_control_flow_v2()

    def loose(v1):
        x = v1.placeholder(tf.float32, [2])
        return {"x": x}, {"y": x * v1.placeholder(tf.float32, [], "keep_prob")}

    for build, message in ((loop, "enable_control_flow_v2"), (loose, "keep_prob")):
        shutil.rmtree(tmp_path / "saved", ignore_errors=True)
        save_v1(build)
        with pytest.raises(UnsupportedError, match=message):
            source(source=SAVED)


def test_a_gradient_through_a_loop(tf, save, source):
    kernel = tf.Variable(np.eye(4, dtype="float32") * 2)

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            _, y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y @ kernel), (0, x))
        return tape.gradient(y, x)

    save(gradient, kernel=kernel)
    np.testing.assert_array_equal(source(source=SAVED).run(x=X)["output_0"], np.full_like(X, 8))


def test_choosing_signatures(tf, save, source):
    save({"double": lambda x: {"y": x * 2}, "negate": lambda x: {"y": -x}})
    with pytest.raises(ColdchainError, match=r"double, negate.*source\.signatures"):
        source(source=SAVED)
    with pytest.raises(ColdchainError, match="no signature triple"):
        source(source=SAVED | {"signatures": ["triple"]})
    np.testing.assert_array_equal(source(source=SAVED | {"signatures": ["negate"]}).run(x=X)["y"], -X)
    assert list(source(source=SAVED | {"signatures": ["double", "negate"]}).check().model.entries) == [
        "double",
        "negate",
    ]


def test_inputs_and_outputs_are_renamed_fixed_and_selected(tf, save, source):
    save(lambda x: {"a": x + 1, "b": x + 2})
    converted = source(source=SAVED, inputs={"row": {"shape": [3, 4]}}, outputs={"second": "b"}).check()
    assert converted.traced.signatures["serving_default"].outputs["second"].shape == (3, 4)
    np.testing.assert_array_equal(converted.run(row=X)["second"], X + 2)
    for config, message in [
        ({"inputs": {"x": {"shape": [3, 5]}}}, r"\[any, 4\] in the model"),
        ({"inputs": {"x": {"shape": [3, 4], "dtype": "int32"}}}, "float32 in the model"),
        ({"outputs": ["c"]}, "outputs are a, b"),
    ]:
        with pytest.raises(ColdchainError, match=message):
            source(source=SAVED, **config)


def test_examples_tell_which_dynamic_dimensions_are_equal(tf, save, source):
    specs = [tf.TensorSpec([None, 4], name=name) for name in ("queries", "items", "weights")]
    save(lambda queries, items, weights: tf.matmul(queries * weights, items, transpose_b=True), specs)
    converted = source({"queries": X, "weights": X, "items": np.ones((5, 4), "float32")}, source=SAVED).check()
    words = {name: spec.shape[0] for name, spec in converted.traced.signatures["serving_default"].inputs.items()}
    assert words["queries"] == words["weights"] != words["items"]


def test_the_digest_follows_the_content(tf, save, source):
    def digest(value):
        kernel = tf.Variable(KERNEL * value)
        save(lambda x: x @ kernel, kernel=kernel)
        return source(source=SAVED).traced.digest

    assert digest(1) == digest(1) != digest(2)


def test_all_that_has_state_is_refused_by_name_at_once(tf, save, source):
    calls, seen = tf.Variable(0, name="calls"), tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def serve(x):
        tf.cond(x[0, 0] > 0, lambda: calls.assign_add(1), lambda: 0)
        tf.io.write_file("log.txt", "called")
        return (
            tf.nn.dropout(x, 0.5) + seen.lookup(tf.constant(1, tf.int64)) + tf.numpy_function(np.sin, [x], tf.float32)
        )

    save(serve, calls=calls, seen=seen)
    with pytest.raises(UnsupportedError) as refusal:
        source(source=SAVED)
    for words in ("AssignAddVariableOp of `calls`", "WriteFile", "PyFunc", "RandomUniform", "MutableHashTableV2"):
        assert words in str(refusal.value)


def test_custom_ops_are_listed_together(tf, save, source, tmp_path):
    save(lambda x: tf.math.lgamma(tf.math.digamma(x)))
    file = tmp_path / "saved/saved_model.pb"
    file.write_bytes(file.read_bytes().replace(b"Lgamma", b"Custom").replace(b"Digamma", b"Foreign"))
    with pytest.raises(UnsupportedError, match="Custom, Foreign"):
        source(source=SAVED)


def test_the_reference_is_the_model_as_written(tf, save, source):
    save(lambda x: tf.argmin(tf.nn.relu(x), 1, tf.int32))
    ties = np.array([[5, -1, -2, -3]], "float32")
    assert source({"x": ties}, source=SAVED).check("tensorflow", "litert").run(x=ties)["output_0"] == 1


def test_state_in_another_signature_does_no_harm(tf, save, source):
    kernel = tf.Variable(KERNEL)
    save({"serving_default": lambda x: x @ kernel, "train": lambda x: kernel.assign(kernel * x[0, 0])}, kernel=kernel)
    np.testing.assert_allclose(source(source=SAVED).run(x=X)["output_0"], X @ KERNEL, rtol=1e-5)


@pytest.mark.parametrize("file", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_a_truncated_file_is_named(tf, save, source, tmp_path, file):
    kernel = tf.Variable(KERNEL)
    save(lambda x: x @ kernel, kernel=kernel)
    (tmp_path / "saved" / file).write_bytes((tmp_path / "saved" / file).read_bytes()[:20])
    with pytest.raises(ColdchainError, match="truncated"):
        source(source=SAVED)
