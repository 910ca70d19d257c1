"""Ops of ordinary TensorFlow models that TF.js or LiteRT has no kernel for."""

import numpy as np
import pytest
import support

from coldchain.core.errors import ConfigError, UnsupportedError
from coldchain.pipeline import refusing

RNG = np.random.default_rng(0)
WAVES = RNG.normal(size=(3, 200)).astype("float32")
IDS = np.int32([[0, 0, 0], [1, 5, 1], [0, 3, 0]])
TEXTS = np.array([["Red, green BLUE!"], [""], ["Zé z\tA,,b"], ["?"]])


@pytest.fixture
def saved(tf, source, tmp_path):
    def convert(function, x, *kept, **options):
        module, spec = tf.Module(), tf.TensorSpec([None, *x.shape[1:]], tf.constant(x).dtype, "x")
        module.kept, module.f = kept, tf.function(function, [spec], autograph=False, **options)
        tf.saved_model.save(module, str(tmp_path / "saved"), module.f)
        return source({"x": x}, source={"saved_model": "saved"})

    return convert


def test_fourier_transforms(tf, saved):
    signal = tf.signal

    def function(x):
        spectrum = signal.stft(x, 100, 50)
        mel = tf.abs(spectrum) @ signal.linear_to_mel_weight_matrix(8, 65)
        plane = tf.cast(tf.reshape(x, [-1, 10, 20]), "complex64")
        return [
            signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-3)),
            signal.inverse_stft(spectrum * tf.complex(1.0, 0.5), 100, 50),
            tf.math.imag(signal.rfft(x, [134])),
            tf.abs(signal.fftshift(signal.fft2d(plane), [1, 2]) ** 2),
        ]

    saved(function, WAVES).check("litert", "wasm")


def test_combined_non_max_suppression(tf, saved):
    def function(x):
        numbers = tf.sigmoid(tf.reshape(x, [-1, 10, 20]))
        shared, own = numbers[:, :, None, :4] * 1.2, tf.reshape(numbers[..., :12], [-1, 10, 3, 4])
        return [
            *tf.image.combined_non_max_suppression(shared, numbers[..., 17:], 3, 5, 0.2, 0.4),
            *tf.image.combined_non_max_suppression(own, numbers[..., 17:], 2, 9, 0.0, 0.7, clip_boxes=False),
        ]

    saved(function, WAVES).check("litert", "wasm")


def test_xla_slices(tf, saved):
    from tensorflow.compiler.tf2xla.python import xla

    def function(x):
        start = tf.cast(x[0, 0] * 900, "int32")
        return [xla.dynamic_update_slice(x, xla.dynamic_slice(x, [0, at], [1, 3]) * 2, [9, -at]) for at in (start, 7)]

    saved(function, WAVES, jit_compile=True).check("litert", "wasm")


def test_sparse_features(tf, saved):
    table = tf.Variable(RNG.normal(size=(6, 2)).astype("float32"))

    def function(x):
        ids = tf.sparse.from_dense(x)
        weights = tf.cast(ids, "float32")
        return [
            tf.nn.safe_embedding_lookup_sparse(table, ids, combiner="sqrtn"),
            tf.nn.safe_embedding_lookup_sparse(table, ids, weights, combiner="mean"),
            tf.sparse.sparse_dense_matmul(weights, table[:3]),
        ]

    converted = saved(function, IDS, table).check("litert", "wasm")
    for runtime in ("litert", "wasm"):
        for got in support.run_model(converted.model, {"x": IDS * 0}, runtime).values():
            assert got.tolist() == [[0, 0]] * 3


def test_category_encoding_and_float64(keras, source, tmp_path):
    layers, x = keras.layers, keras.Input((3,), dtype="int32", name="x")
    encoded = [layers.Flatten()(layers.CategoryEncoding(6, mode)(x)) for mode in ("one_hot", "multi_hot", "count")]
    features = layers.Concatenate()([*encoded, layers.IntegerLookup(vocabulary=[1, 3], output_mode="count")(x) * 1.0])
    keras.Model(x, layers.Dense(2, "tanh", dtype="float64")(features)).save(tmp_path / "model.keras")
    source({"x": IDS}, source={"keras": "model.keras"}).check("litert", "wasm")


def test_strings_are_compared_hashed_and_picked_in_tfjs(tf, saved):
    table, titles = tf.Variable(RNG.normal(size=(8, 2)).astype("float32")), tf.Variable(["é", "two", ""])

    def function(x):
        pieces = tf.strings.split(x[:, 0], ",").to_sparse()
        ids = pieces.with_values(tf.strings.to_hash_bucket_fast(pieces.values, 8))
        return [tf.nn.safe_embedding_lookup_sparse(table, ids), tf.gather(titles, tf.cast(x != "", "int32"))]

    converted = saved(function, TEXTS, table, titles).check("wasm", "cpu")
    nothing = np.array([[b""]], object)
    got = support.run_model(converted.model, {"x": nothing}, "wasm")["output_0"]
    np.testing.assert_allclose(got, function(tf.constant(nothing))[0], atol=1e-6)


@pytest.fixture
def text_model(keras, tmp_path):
    layers, x = keras.layers, keras.Input((1,), dtype="string", name="x")
    words = layers.TextVectorization(vocabulary=["red", "blue", "zé", "ab"], output_sequence_length=4, name="words")(x)
    grams = layers.TextVectorization(vocabulary=["z", "red green"], output_mode="count", ngrams=2, name="grams")(x)
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(6, 3)(words))
    model = keras.Model(x, {"output": layers.Dense(2)(pooled), "counted": layers.Dense(2)(grams)})
    model.save(tmp_path / "model.keras")
    return model


def test_text_vectorization_in_tfjs(text_model, tf, source):
    converted = source({"x": TEXTS}, source={"keras": "model.keras"}).check("wasm")
    nothing = np.array([[b""], [b"!"]], object)
    got = support.run_model(converted.model, {"x": nothing}, "wasm")["output"]
    np.testing.assert_allclose(got, text_model(tf.constant(nothing))["output"], atol=1e-6)


def test_tflite_takes_a_model_from_after_its_text(text_model, tf, source):
    whole = source({"x": TEXTS}, source={"keras": "model.keras"})
    with pytest.raises(UnsupportedError, match="StringLower") as refusal:
        whole.check("litert")
    scopes = whole.frontend.text_scopes(whole.config, whole.snapshot)
    assert sorted(scope.rpartition("/")[2] for scope in scopes) == ["grams", "words"]
    assert f"after: [{', '.join(scopes)}]" in refusing.advice(whole.config, {"served": str(refusal.value)}, scopes)

    rest = source({"x": TEXTS}, source={"keras": "model.keras", "after": scopes}).check("litert")
    passed = {name: text_model.get_layer(name)(TEXTS).numpy() for name in ("words", "grams")}
    np.testing.assert_allclose(rest.run(**passed)["output"], text_model(tf.constant(TEXTS))["output"], atol=1e-6)
    with pytest.raises(ConfigError, match=r"names tokens.*words"):
        source({"x": TEXTS}, source={"keras": "model.keras", "after": ["tokens"]})


def test_tfjs_takes_int64_ids_once_they_are_declared_int32(tf, saved, source):
    ids = IDS.astype("int64") * 1000
    with pytest.raises(UnsupportedError, match=r"input 'x'.*`dtype: int32`"):
        saved(lambda x: x % 97, ids).check("litert").check("wasm")
    inputs = {"x": {"shape": ["batch", 3], "dtype": "int32"}}
    source({"x": ids}, source={"saved_model": "saved"}, inputs=inputs).check("wasm")
