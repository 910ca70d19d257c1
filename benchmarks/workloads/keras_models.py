"""Keras models for devices: python keras_models.py NAME FOLDER

Leaves model.keras, examples.npz, and unseen.npz with the answers as `y`. For a microcontroller's model, it also leaves
the official converter's integer-only file, in official/.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits, load_sample_images

Made = tuple[Any, Any, Any]
"""A model, its examples, and unseen inputs."""

RANDOM = np.random.default_rng(0)


def trained(shape: tuple[int, ...], *body: Any) -> Made:
    digits, labels = load_digits(return_X_y=True)
    x = np.float32(digits / 16).reshape(-1, *shape)
    model = keras.Sequential([keras.Input(shape), *body, layers.Dense(10, activation="softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x[:1200], labels[:1200], epochs=6, verbose=0)
    return model, x[:100], x[1200:1400]


def settled(model: Any, x: Any, examples: int = 64) -> Made:
    """Seeded weights, with batch norms that have seen the data, or every input would get one answer."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(x[:64], training=True)
    return model, x[:examples], x[64:]


def crops(side: int) -> Any:
    photographs = load_sample_images().images
    corners = enumerate(RANDOM.integers(0, 230, (264, 2)))
    return np.float32([photographs[n % 2][top::2, left::2][:side, :side] for n, (top, left) in corners])


def keyword_spotter() -> Made:
    """DS-CNN, on 49 frames of 10 coefficients."""
    body = [layers.Conv2D(64, (10, 4), 2, "same")]
    for _ in range(4):
        body += [layers.DepthwiseConv2D(3, padding="same"), layers.Conv2D(64, 1)]
    normed = [each for layer in body for each in (layer, layers.BatchNormalization(), layers.ReLU())]
    head = [layers.AveragePooling2D((25, 5)), layers.Flatten(), layers.Dense(12)]
    gain, offset = RANDOM.uniform(0.3, 1, (164, 1, 10, 1)), RANDOM.normal(size=(164, 1, 10, 1))
    x = np.float32(RANDOM.normal(size=(164, 49, 10, 1)) * gain + offset)
    return settled(keras.Sequential([keras.Input(x.shape[1:]), *normed, *head]), x)


def application(name: str, side: int, **options: Any) -> Any:
    build = getattr(keras.applications, name)
    return build(input_shape=(side, side, 3), weights=None, classes=20, classifier_activation=None, **options)


def convnext() -> Made:
    """Its blocks start with a scale of 1e-6, which would hide whatever went wrong in them."""
    model, x = application("ConvNeXtTiny", 64), crops(64)
    for scale in (weight for weight in model.weights if "layer_scale" in weight.path):
        scale.assign(RANDOM.uniform(0.2, 1, scale.shape))
    return model, x[:2], x[2:3]


MICRO: dict[str, Callable[[], Made]] = {
    "mlp": lambda: trained((64,), layers.Dense(64, activation="relu"), layers.Dense(32, activation="relu")),
    "cnn": lambda: trained(
        (8, 8, 1),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.MaxPool2D(),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Flatten(),
    ),
    "keyword_spotter": keyword_spotter,
    "mobilenet_v2": lambda: settled(application("MobileNetV2", 96, alpha=0.35), crops(96) / 127.5 - 1),
}
GPU: dict[str, Callable[[], Made]] = {
    "mobilenet_v3": lambda: settled(application("MobileNetV3Large", 64), crops(64), examples=2),
    "convnext": convnext,
}


def in_integers(model: Any, examples: Any) -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x[None]] for x in examples)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    return bytes(converter.convert())


def main(name: str, folder: Path) -> None:
    keras.utils.set_random_seed(0)
    body, examples, unseen = (MICRO | GPU)[name]()
    x = keras.Input(examples.shape[1:], batch_size=1, name="x")
    model = keras.Model(x, body(x))
    (folder / "official").mkdir(parents=True, exist_ok=True)
    if name in MICRO:
        (folder / "official" / "model.tflite").write_bytes(in_integers(model, examples))
    model.save(folder / "model.keras")
    np.savez(folder / "unseen.npz", x=unseen, y=np.asarray(body(unseen, training=False)))
    np.savez(folder / "examples.npz", x=examples)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
