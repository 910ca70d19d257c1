"""Call a loaded TensorFlow model. Importing this imports TensorFlow, without its optional friends."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def without_grappler() -> Iterator[None]:
    """For a source's own answers: Grappler changes some, such as an argmin over ties."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def plain_session(graph: Any) -> Any:
    """A session without Grappler."""
    config = tf.compat.v1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})
    return tf.compat.v1.Session(graph=graph, config=config)


def run_session(session: Any, fetches: dict[str, str], feeds: Arrays) -> Arrays:
    outputs = session.run(fetches, feeds)
    return {name: np.asarray(out, object if isinstance(out, bytes) else None) for name, out in outputs.items()}


def own_words(error: Exception) -> str:
    """TensorFlow's message without its stack of Python frames."""
    words = re.sub(
        r"\{\{function_node .*?\}\} ?| defined at \(most recent call last\)|\[Op:.*\]|\x1b\[\d+m", "", str(error)
    )
    lines = [line.strip() for line in words.splitlines() if line.strip() and not line.startswith((" ", "\t"))]
    return f"{' '.join(lines)[:600].rstrip('.') or type(error).__name__}."
