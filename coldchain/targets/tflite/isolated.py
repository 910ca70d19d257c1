"""Runtimes that need a process of their own: TFLite Micro, which aborts at a fault, and old TensorFlow Lite."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from coldchain.core.errors import GateError, TransientError
from coldchain.store.arrays import Arrays
from coldchain.store.home import scratch
from coldchain.targets.base import Answer, Runtime
from coldchain.targets.tflite import MAIN_FILE, reading, wheels
from coldchain.targets.tflite.tensors import from_integers, to_integers
from coldchain.targets.web.pipes import Child

SCRIPT = Path(__file__).parent / "scripts" / "interpreter.py"
CRASHES = re.compile(r"status -(6|8|11)\b")  # an abort, a division by zero or a stray pointer: no retry helps


class Isolated(Runtime):
    """The other end is scripts/interpreter.py."""

    def __init__(self, title: str, wheel: wheels.Wheel, python: str) -> None:
        self.title, self.version = title, wheel.version
        self._command = [python, "-I", str(SCRIPT), wheel.name, str(wheel.setup())]
        self._exits = ExitStack()
        self._arrays = self._exits.enter_context(scratch()) / "arrays.npz"
        self._start()

    @property
    def pid(self) -> int:
        return self._child.process.pid

    def load(self, folder: Path) -> None:
        if self._child.process.poll() is not None:
            self._child.close()
            self._start()
        self._model = reading.read(folder / MAIN_FILE).model
        self.arena = self._ask(method="load", path=str(folder / MAIN_FILE)).get("arena")

    def call(self, entry: str, inputs: Arrays) -> Answer:
        signature = next(each for each in self._model.signatureDefs if reading.text(each.signatureKey) == entry)
        tensors = self._model.subgraphs[signature.subgraphIndex].tensors
        taken, given = (
            {reading.text(end.name): reading.scale(tensors[end.tensorIndex]) for end in ends or ()}
            for ends in (signature.inputs, signature.outputs)
        )
        arrays = [to_integers(np.asarray(inputs[name]), *scale) for name, scale in taken.items()]
        np.savez(self._arrays, *(array.astype("S") if array.dtype == object else array for array in arrays))
        reply = self._ask(method="run", path=str(self._arrays), entry=entry, inputs=[*taken], outputs=[*given])
        with np.load(self._arrays) as results:
            arrays = [array.astype(object) if array.dtype.kind == "S" else array for array in results.values()]
        pairs = zip(given.items(), arrays, strict=True)
        return Answer({name: from_integers(array, *scale) for (name, scale), array in pairs}, reply["seconds"])

    def close(self) -> None:
        self._child.close()
        self._exits.close()

    def _start(self) -> None:
        self._child = Child(self.title, self._command, b"\n")
        self._child.receive()

    def _ask(self, **request: Any) -> Any:
        self._child.send(request)
        try:
            reply = self._child.receive()
        except TransientError as error:
            if not CRASHES.search(str(error)):
                raise
            reply = {"error": str(error)}
        if "error" in reply:
            raise GateError(f"{self.title} cannot {request['method']} the model: {reply['error']}")
        return reply


def micro() -> Runtime:
    return Isolated("TFLite Micro", wheels.MICRO, sys.executable)


def old_runtime(minor: int) -> Runtime:
    found = wheels.old_runtime(minor)
    assert found
    return Isolated(f"TensorFlow Lite 2.{minor}", *found)
