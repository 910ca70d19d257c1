"""Run a float model that only serves to measure: for its activations, or for what noise in a layer does.

Those are the same in every runtime, so LiteRT stands in for a slower one wherever it takes the model.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from coldchain.core.records import Example, Optimized
from coldchain.graph import storage
from coldchain.graph.ir import Model
from coldchain.quantization import weights
from coldchain.quantization.plan import Plan
from coldchain.quantization.statistics import Statistics
from coldchain.store.home import scratch
from coldchain.targets import tflite
from coldchain.targets.base import Format, Runtime
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS

T = TypeVar("T")


def measure(model: Model, format: Format[Any], runtime: str, work: Callable[[Runtime], T]) -> T:
    """`model` is in the format's ops. `work` gets it loaded, and may be started over."""
    if format.is_slow:
        with suppress(Exception):  # whatever LiteRT lacks, the model is meant for its own runtime
            format.unfuse(plain := storage.load(storage.save(model)))
            (stand_in := FORMATS[tflite.TFLite.name]).legalize(plain)
            return _run(plain, stand_in, tflite.CPU, work)
    return _run(model, format, runtime, work)


def calibrate(
    optimized: Optimized, target: Target, runtime: str, examples: Sequence[Example], workspace: Path, effort: int
) -> None:
    """Leave in the workspace the statistics of a legalized model that this effort, or a lower, needs."""
    format, model = FORMATS[target.format], storage.load(optimized.model)
    operators = format.scheme(model, target, "none").operators
    statistics = Statistics(model, weights.find(model, operators).values(), operators)
    probes = format.probed(model, target, statistics)
    examples = [example for example in dict.fromkeys(examples) if example.entry in probes.entries]

    def record(running: Runtime) -> None:
        statistics.record(examples, lambda *call: running.call(*call).outputs, effort, workspace)

    measure(probes if examples else Model({}), format, runtime, record)


def _run(model: Model, format: Format[Any], runtime: str, work: Callable[[Runtime], T]) -> T:
    with scratch() as folder, closing(format.start(runtime)) as running:
        if model.entries:
            format.write(model, format.options(format=format.name), Plan(), folder)
            running.load(folder)
        return work(running)
