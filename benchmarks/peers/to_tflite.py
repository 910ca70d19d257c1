"""The official route from JAX to TFLite. It runs on current JAX and TensorFlow."""

import sys

import tensorflow as tf
from jax.experimental import jax2tf
from job import Job

job = Job(*sys.argv[1:])
module = tf.Module()
module.weights = tf.nest.map_structure(tf.Variable, job.variables)
lowered = jax2tf.convert(job.function, with_gradient=False)
traced = tf.function(lambda *inputs: lowered(module.weights, *inputs), autograph=False)
function = traced.get_concrete_function(*job.signature)


def calibration():
    for row in zip(*job.examples.values(), strict=True):
        yield {name: value[None] for name, value in zip(job.examples, row, strict=True)}


for mode, folder in job.folders.items():
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
    converter.optimizations = [] if mode == "none" else [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16] if mode == "float16" else []
    converter.representative_dataset = calibration if mode == "int8" else None
    flatbuffer = converter.convert()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.tflite").write_bytes(flatbuffer)
