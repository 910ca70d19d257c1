"""A process that runs trials, and is replaced when it dies."""

import importlib
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from coldchain.tensorflow.startup import import_tensorflow
from conformance.results import Result


class Worker:
    def __init__(self) -> None:
        self.pool = self._start()

    def _start(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), import_tensorflow)

    def call(self, function: str, *arguments: Any) -> Any:
        return self.pool.submit(_call, function, *arguments).result()

    def run(self, batch: Sequence[str], runtimes: Sequence[str], folder: Path) -> list[Result]:
        try:
            return list(self.call("run", batch, runtimes, folder))
        except BrokenProcessPool:
            self.pool = self._start()
        if len(runtimes) > 1:
            return [result for runtime in runtimes for result in self.run(batch, [runtime], folder)]
        if len(batch) > 1:
            middle = len(batch) // 2
            return self.run(batch[:middle], runtimes, folder) + self.run(batch[middle:], runtimes, folder)
        return [Result(batch[0], runtimes[0], "failed", "the process crashed or timed out")]


def _call(function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module("conformance.trials"), function)(*arguments)
