"""Convert and run harnesses. This happens in a process of its own, which may crash."""

import faulthandler
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coldchain.core.differences import mismatch, relative_error
from coldchain.core.errors import UnsupportedError
from coldchain.core.records import StoredModel
from coldchain.graph import storage
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model
from coldchain.pipeline import stages
from coldchain.store.arrays import Array, Arrays
from coldchain.targets.base import Plan, Runtime
from coldchain.targets.registry import FORMATS
from conformance import harnesses
from conformance.results import RUNTIMES, Result

MAX_ERROR = 1e-4
TIMEOUT_SECONDS = 300


def names(pattern: str) -> list[str]:
    return [name for name in harnesses.by_name() if re.search(pattern, name)]


def run(batch: Sequence[str], runtimes: Sequence[str], folder: Path) -> list[Result]:
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    try:
        results, graphs = [], {}
        for name in batch:
            try:
                graphs[name] = harnesses.lowered(name)
            except Exception as error:
                results += [stopped(name, runtime, error) for runtime in runtimes]
        return results + _side_by_side(graphs, runtimes, folder)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _side_by_side(graphs: dict[str, Graph], runtimes: Sequence[str], folder: Path) -> list[Result]:
    """Most of a small model's cost is fixed, so harnesses share one. Where it does not run, it is halved."""
    if not graphs or not runtimes:
        return []
    examples = [harnesses.example(name, folder) for name in graphs]
    inputs = {f"h{at}_{key}": x for at, (given, _) in enumerate(examples) for key, x in given.items()}
    results, errors = [], {}
    try:
        model = optimized(list(graphs.values()))
    except Exception as error:
        errors = dict.fromkeys(runtimes, error)
    for runtime in (runtime for runtime in runtimes if runtime not in errors):
        try:
            (outputs,) = answers(model, runtime, [inputs])
        except Exception as error:
            errors[runtime] = error
            continue
        for at, (name, (given, wanted)) in enumerate(zip(graphs, examples, strict=True)):
            got = {key: outputs[f"h{at}_{key}"] for key in wanted}
            faults = _faults(got, wanted, MAX_ERROR)
            if faults:
                faults = _faults(got, wanted, MAX_ERROR + harnesses.narrowness(name, given, wanted))
            results.append(Result(name, runtime, "wrong" if faults else "right", "; ".join(faults)))
    items = list(graphs.items())
    if len(items) == 1:
        return results + [stopped(items[0][0], runtime, error) for runtime, error in errors.items()]
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return results + [result for half in halves for result in _side_by_side(dict(half), list(errors), folder)]


def optimized(graphs: Sequence[Graph]) -> StoredModel:
    inputs = {f"h{at}_{key}": value for at, graph in enumerate(graphs) for key, value in graph.inputs.items()}
    outputs = {f"h{at}_{key}": value for at, graph in enumerate(graphs) for key, value in graph.outputs.items()}
    return stages.optimized(storage.save(Model({DEFAULT_ENTRY: Graph(inputs, outputs)})))


def answers(stored: StoredModel, runtime: str, calls: Sequence[Arrays]) -> list[Arrays]:
    format, model = FORMATS[RUNTIMES[runtime]], storage.load(stored)
    format.legalize(model)
    with tempfile.TemporaryDirectory() as written:
        format.write(model, format.options(format=format.name), Plan(), Path(written))
        try:
            _started(runtime).load(Path(written))
            return [_started(runtime).call(DEFAULT_ENTRY, inputs).outputs for inputs in calls]
        except Exception:
            _running.pop(runtime).close()  # it may have died
            raise


_running: dict[str, Runtime] = {}


def _started(runtime: str) -> Runtime:
    if runtime not in _running:
        _running[runtime] = FORMATS[RUNTIMES[runtime]].start(runtime)
    return _running[runtime]


def _faults(got: Arrays, wanted: Arrays, budget: float) -> list[str]:
    return [f"{key} {fault}" for key, want in wanted.items() if (fault := _fault(got[key], want, budget))]


def _fault(got: Array, want: Array, budget: float) -> str | None:
    if problem := mismatch(got, want):
        return problem
    if want.dtype.kind != "f":
        return None if np.array_equal(got, want) else f"differs in {np.count_nonzero(got != want)} of {want.size}"
    error = relative_error(_flushed(got), _flushed(want))
    return None if error <= budget else f"has an error of {error:.2g}"


def _flushed(x: Array) -> Array:
    """JAX's own arithmetic reads a subnormal float as zero."""
    return np.where(abs(x) < np.finfo(np.float32).tiny, 0, x)


def stopped(name: str, runtime: str, error: Exception) -> Result:
    if isinstance(error, UnsupportedError):
        return Result(name, runtime, "refused", " ".join(str(error).split()))
    return Result(name, runtime, "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")
