"""TensorFlow's own loader. Importing this module imports TensorFlow, so that it is not counted as the model's."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from coldchain.core.errors import GateError
from coldchain.store.arrays import Arrays
from coldchain.targets.base import Answer, Runtime
from coldchain.tensorflow.calling import call_by_name, own_words
from coldchain.tensorflow.startup import import_tensorflow

import_tensorflow()

import tensorflow as tf  # noqa: E402
from google.protobuf.message import DecodeError  # noqa: E402


class TensorFlowRuntime(Runtime):
    version = tf.__version__

    def __init__(self) -> None:
        self._model: Any = None

    def load(self, folder: Path) -> None:
        self.close()
        with _as_gate_error("The SavedModel does not load"):
            self._model = tf.saved_model.load(str(folder))

    def call(self, entry: str, inputs: Arrays) -> Answer:
        with _as_gate_error(f"The signature {entry} does not run"):
            started = time.perf_counter()
            outputs = call_by_name(self._model.signatures[entry], inputs)
            return Answer(outputs, time.perf_counter() - started)

    def close(self) -> None:
        if self._model is not None:
            self._model = None
            gc.collect()  # a loaded model is full of reference cycles


@contextmanager
def _as_gate_error(what: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, DecodeError, OSError, KeyError, TypeError, ValueError, IndexError) as error:
        raise GateError(f"{what}: {own_words(error)}") from error
