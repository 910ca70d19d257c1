import importlib.util
import os
import shutil

import pytest

from coldchain.targets.web import chromium
from coldchain.tensorflow.startup import import_tensorflow

if importlib.util.find_spec("tensorflowjs"):
    os.environ["TFDF_DISABLE_WELCOME_MESSAGE"] = "1"
    importlib.import_module("tensorflowjs")  # before TensorFlow is imported without Keras
import_tensorflow()


@pytest.fixture
def browser_installed():
    if not any(map(shutil.which, chromium.NAMES)):
        pytest.skip("Chromium is not on the PATH")


@pytest.fixture(params=["wasm", "cpu", "webgl"])
def backend(request):
    if request.param == "webgl":
        request.getfixturevalue("browser_installed")
    return request.param


@pytest.fixture(scope="session")
def traced():
    """Turns a TensorFlow function and inputs by name into a model. `dynamic` axes are left open in every input."""
    import tensorflow as tf

    from coldchain.graph.ir import DEFAULT_ENTRY, Model
    from coldchain.tensorflow import from_tensorflow
    from coldchain.tensorflow.to_tensorflow import Exported

    def trace(function, inputs, dynamic=()):
        specs = [
            tf.TensorSpec(
                [None if axis in dynamic else size for axis, size in enumerate(x.shape)], tf.constant(x).dtype
            )
            for x in inputs.values()
        ]
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
        outputs = concrete.structured_outputs
        names = sorted(outputs) if isinstance(outputs, dict) else [f"y{at}" for at in range(len(concrete.outputs))]
        exported = Exported(
            concrete.graph.as_graph_def(),
            dict(zip(inputs, (tensor.name for tensor in concrete.inputs), strict=True)),
            dict(zip(names, (tensor.name for tensor in concrete.outputs), strict=True)),
            effects=[],
        )
        return Model({DEFAULT_ENTRY: from_tensorflow.read(exported)})

    return trace
