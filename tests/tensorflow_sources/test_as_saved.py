"""Models in the files that people have: of Keras 2, with op layers, saved by TensorFlow, frozen, or from keras-hub."""

import json

import h5py
import numpy as np
import pytest

from coldchain.core.errors import ColdchainError, UnsupportedError

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(0, 255, (2, 6, 6, 3)).astype("float32")


@pytest.fixture
def keras_2(tf):
    import tf_keras

    return tf_keras


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_keras_2_with_a_base_model_and_op_layers(keras_2, tf, source, tmp_path, name):
    layers, inner, x = keras_2.layers, keras_2.Input((6, 6, 3)), keras_2.Input((6, 6, 3), name="x")
    base = keras_2.Model(inner, layers.BatchNormalization()(layers.DepthwiseConv2D(3, activation="swish")(inner)))
    features = base(keras_2.applications.mobilenet_v2.preprocess_input(x), training=False)
    model = keras_2.Model(x, layers.Dense(2, kernel_regularizer="l2")(tf.reduce_mean(tf.nn.relu6(features), [1, 2])))
    base.compile(keras_2.optimizers.Adam(), keras_2.losses.Huber(), [keras_2.metrics.AUC()])
    model.compile(keras_2.optimizers.SGD(), lambda want, got: got - want)
    model.save(tmp_path / name)
    got = source(source={"keras": name}).check("litert").run(x=IMAGES)["output"]
    np.testing.assert_allclose(got, model(IMAGES), atol=1e-6)


def test_a_keras_2_file_runs_no_code(keras_2, tf, source, tmp_path):
    x = keras_2.Input((2,))
    keras_2.Model(x, keras_2.layers.Lambda(lambda x: x * 2)(x)).save(tmp_path / "model.h5")
    with pytest.raises(UnsupportedError, match="Lambda layer"):
        source(source={"keras": "model.h5"})

    def saved_with(old, new):
        keras_2.Model(x, keras_2.layers.Dense(2)(tf.abs(x))).save(tmp_path / "model.h5")
        with h5py.File(tmp_path / "model.h5", "r+") as file:
            assert old in file.attrs["model_config"]
            file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)
        return source(source={"keras": "model.h5"})

    with pytest.raises(UnsupportedError, match=r"calls tf\.io\.read_file"):
        saved_with('"math.abs"', '"io.read_file"')
    with pytest.raises(UnsupportedError, match="custom object my_activation"):
        saved_with('"linear"', json.dumps({"class_name": "function", "module": "my_code", "config": "my_activation"}))


def test_keras_3_h5_with_ops(keras, source, tmp_path):
    x = keras.Input((6, 6, 3), name="x")
    pixels = keras.applications.resnet50.preprocess_input(x) - keras.ops.mean(x / 2, axis=[1, 2], keepdims=True)
    model = keras.Model(x, keras.layers.Subtract()([pixels, keras.layers.Conv2D(3, 1)(pixels)]))
    model.save(tmp_path / "model.h5")
    got = source(source={"keras": "model.h5"}).run(x=IMAGES)["output"]
    np.testing.assert_allclose(got, model(IMAGES), atol=1e-3)


@pytest.mark.parametrize("in_a_module", [False, True])
def test_keras_3_saved_by_tensorflow(keras, tf, source, tmp_path, in_a_module):
    model = saved = keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    if in_a_module:
        saved = tf.Module()
        saved.model = model
        saved.f = tf.function(lambda x: model(x), [tf.TensorSpec([None, 6, 6, 3])], autograph=False)
    tf.saved_model.save(saved, str(tmp_path / "saved"))
    converted = source(source={"saved_model": "saved"}, inputs={"x": {"shape": ["batch", 6, 6, 3]}}).check("litert")
    np.testing.assert_allclose(converted.run(x=IMAGES)["output_0"], model(IMAGES), rtol=1e-5)


def test_the_reference_is_what_predict_gives(keras, source, tmp_path):
    model = keras.Sequential([keras.Input((6, 6, 3), dtype="uint8", name="x"), keras.layers.Resizing(5, 5)])
    model.save(tmp_path / "model.keras")
    pixels = IMAGES.astype("uint8")
    got = source({"x": pixels}, source={"keras": "model.keras"}).check().run(x=pixels)["output"]
    np.testing.assert_allclose(got, model.predict(pixels, verbose=0), atol=1e-4)


@pytest.fixture
def frozen(tf, tmp_path):
    """softmax(relu(2 x) w), with an assertion and a constant that nothing reads."""
    weights = RNG.normal(size=(3, 2)).astype("float32")
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder("float32", [None, 3], name="x")
        tf.constant(7, name="unused")
        tf.debugging.Assert(tf.size(x) > 0, [x])
        hidden = tf.nn.relu(tf.multiply(x, 2, name="scaled"), name="body/hidden")
        tf.identity(tf.nn.softmax(hidden @ weights), name="answer")
    (tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    (tmp_path / "frozen.pbtxt").write_text(str(graph.as_graph_def()))
    return weights


@pytest.mark.parametrize("name", ["frozen.pb", "frozen.pbtxt"])
def test_a_frozen_graph_has_its_ends_found(frozen, tf, source, name):
    x = RNG.normal(size=(2, 3)).astype("float32")
    got = source(source={"graph_def": name}).check("litert", "wasm").run(x=x)
    assert got.keys() == {"answer"}
    np.testing.assert_allclose(got["answer"], tf.nn.softmax(np.maximum(2 * x, 0) @ frozen), atol=1e-6)


def test_a_frozen_graph_is_cut_at_any_tensor(frozen, source):
    graph, x = {"graph_def": "frozen.pb"}, np.float32([[-1, 2, 3]])
    converted = source(source=graph, inputs={"scaled": {"shape": [1, 3]}}, outputs={"hidden": "body/hidden:0"}).check()
    assert converted.run(scaled=x)["hidden"].tolist() == [[0, 2, 3]]
    with pytest.raises(ColdchainError, match=r"asks for logits.*ends in answer"):
        source(source=graph, outputs=["logits"])


def test_a_frozen_graph_with_loops(keras, tf, source, tmp_path):
    from coldchain.tensorflow.private import convert_variables_to_constants_v2

    model, x = keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(2), keras.layers.Dense(2)]), IMAGES[0] / 255
    traced = tf.function(lambda x: model(x), autograph=False).get_concrete_function(tf.TensorSpec([None, None, 3]))
    graph_def = convert_variables_to_constants_v2(traced).graph.as_graph_def()
    assert "NextIteration" in {node.op for node in graph_def.node}
    (tmp_path / "frozen.pb").write_bytes(graph_def.SerializeToString())
    got = source({"x": x}, source={"graph_def": "frozen.pb"}).check("litert", "wasm").run(x=x)
    np.testing.assert_allclose(got["Identity"], model(x), atol=1e-6)


def test_graphs_that_are_not_frozen_or_not_whole(frozen, tf, source, tmp_path):
    (tmp_path / "frozen.pb").write_bytes((tmp_path / "frozen.pb").read_bytes()[:-20])
    with pytest.raises(ColdchainError, match="truncated"):
        source(source={"graph_def": "frozen.pb"})
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder("float32", [2], name="x") * tf.Variable([1.0, 2.0], name="scale")
    (tmp_path / "live.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(ColdchainError, match="not frozen: it has the variable scale"):
        source(source={"graph_def": "live.pb"})


def test_a_keras_hub_preset(tf, source, tmp_path):
    hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    backbone = hub.models.BertBackbone(20, num_layers=1, num_heads=2, hidden_dim=8, intermediate_dim=8)
    model = hub.models.BertTextClassifier(backbone, num_classes=3, preprocessor=None)
    model.save_to_preset(tmp_path / "preset")
    ids = RNG.integers(1, 20, (2, 5)).astype("int32")
    arrays = {"token_ids": ids, "segment_ids": ids % 2, "padding_mask": np.ones_like(ids)}
    got = source(arrays, source={"keras": "preset"}).check("litert").run(**arrays)["output"]
    np.testing.assert_allclose(got, model(arrays), atol=1e-6)
