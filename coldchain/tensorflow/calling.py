"""Call a loaded TensorFlow model. Importing this imports TensorFlow, without its optional friends."""

import re
from typing import Any

import numpy as np

from coldchain.store.arrays import Arrays
from coldchain.tensorflow.startup import import_tensorflow

import_tensorflow()

import tensorflow as tf  # noqa: E402


def call_by_name(function: Any, inputs: Arrays) -> Arrays:
    tensors = {name: tf.constant(array, tf.string if array.dtype == object else None) for name, array in inputs.items()}
    outputs = function(**tensors)
    return {name: np.asarray(out.numpy(), out.dtype.as_numpy_dtype) for name, out in outputs.items()}


def own_words(error: Exception) -> str:
    """TensorFlow's message without its stack of Python frames."""
    words = re.sub(
        r"\{\{function_node .*?\}\}| defined at \(most recent call last\)|\[Op:.*\]|\x1b\[\d+m", "", str(error)
    )
    lines = [line.strip() for line in words.splitlines() if line.strip() and not line.startswith((" ", "\t"))]
    return f"{' '.join(lines)[:600].rstrip('.') or type(error).__name__}."
