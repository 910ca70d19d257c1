"""Usage: python interpreter.py WHEEL FOLDER. Answers each line of standard input with one line, and ends with it.

It runs on Python 3.9 and later, without coldchain.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

LARGEST_ARENA = 2**30  # untouched pages take no memory
ARENA_STEP = 256


class Micro:
    def __init__(self) -> None:
        self.module = importlib.import_module("tflite_micro.python.tflite_micro.runtime")

    def load(self, path: str) -> dict[str, int]:
        """Planning takes room that the plan does not show, so the arena is the first size that is seen to do."""
        model = Path(path).read_bytes()
        self.module.Interpreter.from_bytes(model, arena_size=LARGEST_ARENA).print_allocations()
        arena = int(re.findall(r"allocation total (\d+) bytes", new_words())[-1])
        arena = -(-arena // ARENA_STEP) * ARENA_STEP
        while not self._fits(model, arena):
            arena += max(ARENA_STEP, arena // 64 // ARENA_STEP * ARENA_STEP)
        self.interpreter = self.module.Interpreter.from_bytes(model, arena_size=arena)
        return {"arena": arena}

    def run(self, entry: str, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        for position, array in enumerate(inputs.values()):
            self.interpreter.set_input(array, position)
        self.interpreter.invoke()
        return [self.interpreter.get_output(position).copy() for position in range(len(outputs))]

    def _fits(self, model: bytes, arena: int) -> bool:
        """Tried in a child, since some kernels use what they failed to allocate."""
        if not (child := os.fork()):
            status = 1
            try:
                self.module.Interpreter.from_bytes(model, arena_size=arena)
                status = 0
            finally:
                os._exit(status)
        return not os.waitpid(child, 0)[1] or arena >= LARGEST_ARENA


class Old:
    def __init__(self) -> None:
        self.module = importlib.import_module("tflite_runtime.interpreter")

    def load(self, path: str) -> dict[str, int]:
        interpreter = self.module.Interpreter(model_path=path)
        self.runners = {name: interpreter.get_signature_runner(name) for name in interpreter.get_signature_list()}
        return {}

    def run(self, entry: str, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
        results = self.runners[entry](**inputs)
        return [results[name] for name in outputs]


def new_words() -> str:
    """What the runtime has printed since the last call. Standard error is a file."""
    end = os.lseek(2, 0, os.SEEK_END)
    text = os.pread(2, end, 0).decode(errors="replace")
    os.ftruncate(2, 0)
    os.lseek(2, 0, os.SEEK_SET)
    return text


def answer(runtime: Micro | Old, request: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

    if request["method"] == "load":
        return runtime.load(request["path"])
    with np.load(request["path"]) as arrays:
        inputs = {name: arrays[f"arr_{at}"] for at, name in enumerate(request["inputs"])}
    started = time.perf_counter()
    results = runtime.run(request["entry"], inputs, request["outputs"])
    seconds = time.perf_counter() - started
    np.savez(request["path"], *(array.astype("S") if array.dtype == object else array for array in results))
    return {"seconds": seconds}


def main() -> None:
    sys.path.insert(0, sys.argv[2])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    runtime = Micro() if sys.argv[1] == "tflite-micro" else Old()
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        new_words()
        try:
            reply = answer(runtime, json.loads(line))
        except (ValueError, RuntimeError) as error:
            reply = {"error": " ".join(f"{new_words()[-600:]} {error}".split())}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
