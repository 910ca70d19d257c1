"""Small models, written as TensorFlow functions, for the tests of this format."""

import numpy as np
import support

from coldchain.core.differences import relative_error
from coldchain.core.records import Example
from coldchain.graph.ir import DEFAULT_ENTRY, Model
from coldchain.store.arrays import put_arrays
from coldchain.targets.tflite import TFLite, reading
from coldchain.tensorflow.startup import import_tensorflow

import_tensorflow()
import tensorflow as tf  # noqa: E402

FORMAT = TFLite()
TARGET = FORMAT.options(format="tflite")


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def kernel(*shape, seed=1):
    return floats(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[:-1])))


def named(arrays):
    return {f"x{position}": np.asarray(array) for position, array in enumerate(arrays)}


def graph_of(function, arrays, shapes=None):
    """Inputs are x0, x1, ... and outputs y0, y1, ... `shapes` may leave dimensions dynamic."""
    from coldchain.tensorflow import from_tensorflow
    from coldchain.tensorflow.to_tensorflow import Exported

    shapes = shapes or [np.shape(array) for array in arrays]
    specs = [tf.TensorSpec(shape, tf.constant(array).dtype) for shape, array in zip(shapes, arrays, strict=True)]
    traced = tf.function(lambda *inputs: tf.nest.flatten(function(*inputs)), autograph=False)
    concrete = traced.get_concrete_function(*specs)
    inputs = {f"x{position}": tensor.name for position, tensor in enumerate(concrete.inputs)}
    outputs = {f"y{position}": tensor.name for position, tensor in enumerate(concrete.outputs)}
    return from_tensorflow.read(Exported(concrete.graph.as_graph_def(), inputs, outputs, effects=[]))


def write(folder, function, *arrays, shapes=None, mode="none", examples=None, **options):
    """Returns the layers. Without `examples`, only int8 calibrates, on `arrays`."""
    model = Model({DEFAULT_ENTRY: graph_of(function, arrays, shapes)})
    calibration = [Example(entry=DEFAULT_ENTRY, inputs=put_arrays(named(each))) for each in examples or [arrays]]
    calibration = calibration if examples or mode == "int8" else []
    return support.write_model(model, "litert", folder, mode, tuple(calibration), **options)


def error(folder, function, *arrays):
    """The worst relative error of the model in a folder, against TensorFlow. Types have to agree too."""
    runtime = support.started("litert")
    runtime.load(folder)
    got = runtime.call(DEFAULT_ENTRY, named(arrays)).outputs
    wanted = [np.asarray(tensor) for tensor in tf.nest.flatten(function(*map(tf.constant, arrays)))]
    pairs = [(got[f"y{position}"], want) for position, want in enumerate(wanted)]
    assert [ours.dtype for ours, _ in pairs] == [want.dtype for want in wanted]
    exact = all(np.array_equal(ours, want) for ours, want in pairs if want.dtype.kind in "iub")
    return max(relative_error(ours, want) for ours, want in pairs) if exact else np.inf


def op_counts(folder):
    return FORMAT.describe(folder).ops


def size(folder):
    return (folder / FORMAT.main_file).stat().st_size


def parsed(folder):
    return reading.read(folder / FORMAT.main_file)
