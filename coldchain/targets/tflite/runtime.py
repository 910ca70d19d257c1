"""LiteRT's interpreter with its defaults, called through signatures."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from coldchain.core.errors import GateError
from coldchain.store.arrays import Arrays
from coldchain.targets.base import Answer, Runtime
from coldchain.targets.tflite import MAIN_FILE
from coldchain.targets.tflite.tensors import from_integers, to_integers


class LiteRT(Runtime):
    version = ai_edge_litert.__version__

    def __init__(self) -> None:
        self._runners: dict[str, Any] = {}

    def load(self, folder: Path) -> None:
        self.close()
        with _in_its_own_words("load"):
            interpreter = Interpreter(model_path=str(folder / MAIN_FILE))
            # What is dynamic starts at size 1 or rank 0, which need not suit the model: then the first call allocates.
            shapes = [detail["shape_signature"] for detail in interpreter.get_input_details()]
            if all(len(shape) and -1 not in shape for shape in shapes):
                interpreter.allocate_tensors()
            self._runners = {name: interpreter.get_signature_runner(name) for name in interpreter.get_signature_list()}

    def call(self, entry: str, inputs: Arrays) -> Answer:
        if entry not in self._runners:
            raise GateError(f"{MAIN_FILE} has no signature {entry}; it has {sorted(self._runners)}.")
        runner = self._runners[entry]
        with _in_its_own_words("run"):
            details = runner.get_input_details()
            fed = {name: to_integers(array, *_scale(details.get(name))) for name, array in inputs.items()}
            start = time.perf_counter()
            outputs = runner(**fed)
            seconds = time.perf_counter() - start
            details = runner.get_output_details()
        return Answer({name: from_integers(array, *_scale(details[name])) for name, array in outputs.items()}, seconds)

    def close(self) -> None:
        self._runners = {}


@contextmanager
def _in_its_own_words(action: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise GateError(f"LiteRT cannot {action} the model: {str(error).strip()}") from error


def _scale(detail: dict[str, Any] | None) -> tuple[float, int, str]:
    return (*detail["quantization"], np.dtype(detail["dtype"]).name) if detail else (0, 0, "")
