import numpy as np
import pytest
import support

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.store.arrays import read_arrays
from coldchain.store.rollouts import first_rollout, zeros_of

KERAS = {"keras": "model.keras"}
EVERYWHERE = ("tensorflow", "litert", "wasm")
RNG = np.random.default_rng(0)


def with_statistics(keras, model, batch):
    """Batch norms as after training. With their initial statistics, a deep model's outputs vanish."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(RNG.uniform(0.5, 1.5, layer.gamma.shape))
            layer.beta.assign(RNG.normal(0, 0.3, layer.beta.shape))
    model(batch, training=True)
    return model


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_convolutional_model_in_every_format(keras, source, tmp_path, name):
    layers, images = keras.layers, RNG.normal(size=(3, 12, 12, 3)).astype("float32")
    model = keras.Sequential(
        [
            *(keras.Input((12, 12, 3), name="image"), layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(6)),
            *(layers.SeparableConv2D(8, 3, activation="swish"), layers.MaxPool2D(), layers.Dropout(0.5)),
            *(layers.Flatten(), layers.Dense(5, activation="softmax")),
        ]
    )
    with_statistics(keras, model, images).save(tmp_path / name)
    (tmp_path / name).rename(tmp_path / "download")
    converted = source(source={"keras": "download"}).check(*EVERYWHERE)
    np.testing.assert_allclose(converted.run(image=images)["output"], model(images), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("application", ["MobileNetV2", "EfficientNetB0"])
def test_applications_in_every_format(keras, source, tmp_path, application):
    images = RNG.uniform(0, 255, size=(8, 64, 64, 3)).astype("float32")
    model = getattr(keras.applications, application)(weights=None, input_shape=(64, 64, 3), classes=10)
    with_statistics(keras, model, images).save(tmp_path / "model.keras")
    inputs = {"image": {"shape": ["batch", 64, 64, 3]}}
    source({"image": images}, source=KERAS, inputs=inputs).check(*EVERYWHERE, budget=1e-4)


def test_text_and_lookup_layers(keras, tf, source, tmp_path):
    layers = keras.layers
    inputs = {
        "review": keras.Input((), dtype="string"),
        "city": keras.Input((1,), dtype="string"),
        "stars": keras.Input((1,), dtype="int64"),
    }
    tokens = layers.TextVectorization(vocabulary=["good", "bad", "film"], output_sequence_length=4)(inputs["review"])
    features = [
        layers.GlobalAveragePooling1D()(layers.Embedding(5, 3, mask_zero=True)(tokens)),
        layers.StringLookup(vocabulary=["oslo", "lima"], num_oov_indices=2, output_mode="one_hot")(inputs["city"]),
        layers.IntegerLookup(vocabulary=[1, 5], output_mode="multi_hot")(inputs["stars"]),
    ]
    model = keras.Model(inputs, {"score": layers.Dense(2)(layers.Concatenate()(features)), "tokens": tokens})
    model.save(tmp_path / "model.keras")
    arrays = {
        "review": np.array(["Good film!", "so BAD"]),
        "city": np.array([["lima"], ["rome"]]),
        "stars": np.array([[5], [3]]),
    }
    converted = source(arrays, source=KERAS).check()
    texts = {name: np.char.encode(arrays[name]).astype(object) for name in ("review", "city")}
    got = converted.run(stars=arrays["stars"], **texts)
    assert got["tokens"].tolist() == [[2, 4, 0, 0], [1, 3, 0, 0]]
    np.testing.assert_allclose(
        got["score"], model({name: tf.constant(arrays[name]) for name in arrays})["score"], atol=1e-6
    )


@pytest.mark.parametrize("exported", [False, True])
def test_recurrent_layers_in_every_format(keras, source, tmp_path, exported):
    layers, ids = keras.layers, keras.Input((None,), dtype="int32", name="ids")
    steps = layers.Bidirectional(layers.LSTM(6, return_sequences=True, dropout=0.2))(
        layers.Embedding(20, 4, mask_zero=True)(ids)
    )
    model = keras.Model(ids, [steps, layers.GRU(3, recurrent_dropout=0.2)(steps)])
    model.export(tmp_path / "saved", verbose=False) if exported else model.save(tmp_path / "model.keras")
    arrays = {"ids": np.array([[4, 9, 1, 0, 0], [3, 3, 19, 2, 7]], "int32")}
    converted = source(arrays, source={"saved_model": "saved"} if exported else KERAS).check(*EVERYWHERE)
    np.testing.assert_allclose(converted.run(**arrays)["output_1"], model(arrays["ids"])[1], atol=1e-6)


def test_the_digest_does_not_depend_on_what_was_loaded_before(keras, source, tmp_path):
    keras.Sequential([keras.Input((3, 2)), keras.layers.GRU(2), keras.layers.Dense(2)]).save(tmp_path / "model.keras")
    first = source(source=KERAS).traced.digest
    (tmp_path / "model.keras").rename(tmp_path / "again.keras")
    assert source(source={"keras": "again.keras"}).traced.digest == first


def test_mixed_precision_widens_the_budget(keras, source, tmp_path):
    dense = [keras.layers.Dense(16, activation="tanh", dtype="mixed_bfloat16") for _ in range(2)]
    keras.Sequential([keras.Input((16,), name="x"), *dense]).save(tmp_path / "model.keras")
    converted = source(source=KERAS)
    own_error = converted.reference().own_error
    assert 1e-4 < own_error < 3e-2
    converted.check("tensorflow", "litert", budget=own_error + 1e-4)


def test_stateful_layers_take_and_give_their_state(keras, source, tmp_path):
    layers, stream = keras.layers, RNG.normal(size=(4, 3, 2)).astype("float32")
    options = {"stateful": True, "return_sequences": True}
    model = keras.Sequential(
        [
            keras.Input((3, 2), batch_size=1),
            layers.LSTM(4, name="memory", **options),
            layers.Bidirectional(layers.GRU(3, name="gru", **options)),
            layers.RNN([layers.SimpleRNNCell(2), layers.LSTMCell(5)], stateful=True, name="stack"),
        ]
    )
    model.save(tmp_path / "model.keras")
    converted = source({"x": stream}, source=KERAS, inputs={"x": {"shape": [1, 3, 2]}}, outputs={"y": "output"})
    rollout = first_rollout(converted.traced.examples)
    assert rollout.state.keys() >= {"memory_h", "memory_c", "forward_gru_h", "stack_2"}
    state = {name: zeros_of(spec) for name, spec in rollout.zeros.items()}
    answers = [read_arrays(blob)["y"] for blob in converted.reference().outputs]
    for x, answer in zip(stream[:2, None], answers, strict=False):
        outputs, want = support.run_model(converted.model, {"x": x, **state}, "litert"), model(x)
        state = {name: outputs[new] for name, new in rollout.state.items()}
        np.testing.assert_allclose([outputs["y"], answer], [want, want], atol=1e-5)


def test_a_layer_that_samples_at_inference_is_refused(keras, source, tmp_path):
    class Noisy(keras.layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    keras.Sequential([keras.Input((4,)), Noisy(0.5)]).export(tmp_path / "saved", verbose=False)
    with pytest.raises(UnsupportedError, match=r"seed_generator.* is stateful"):
        source(source={"saved_model": "saved"})


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_code_in_a_file_is_not_run(keras, source, tmp_path, name):
    class Doubler(keras.layers.Layer):
        def call(self, x):
            return x * 2

    for layer, message in (
        (keras.layers.Lambda(lambda x: x * 2), "Lambda layer"),
        (Doubler(), "custom object Doubler"),
    ):
        keras.Sequential([keras.Input((2,)), layer]).save(tmp_path / name)
        with pytest.raises(UnsupportedError, match=f"{message}.*model.export"):
            source(source={"keras": name})


def test_files_that_hold_no_model(keras, source, tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ColdchainError, match="weights but no model"):
        source(source={"keras": "model.weights.h5"})
    model.save(tmp_path / "model.keras")
    (tmp_path / "model.keras").write_bytes((tmp_path / "model.keras").read_bytes()[:900])
    with pytest.raises(ColdchainError, match="truncated"):
        source(source=KERAS)
