"""Run seeded random programs in the real runtimes. Exits with 1 if any differs from JAX, or fails."""

import argparse
import sys
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from coldchain.graph import ops
from coldchain.graph.ir import Graph
from coldchain.sources.jax import lowering
from coldchain.store.arrays import Array
from coldchain.tensorflow.startup import import_tensorflow
from conformance import results
from conformance.programs import WIDTH, Program
from conformance.results import RUNTIMES, Result

BATCH = 10
TOLERANCE = 2e-4
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


def run(seeds: Sequence[int], runtimes: Sequence[str]) -> list[Result]:
    """TF.js is not given the int64 programs, whose inputs it refuses."""
    import_tensorflow()
    found: list[Result] = []
    for wide in (False, True):
        programs = [program for program in map(Program, seeds) if (program.dtype == "int64") == wide]
        with jax.enable_x64(wide):
            found += _together(programs, [name for name in runtimes if not wide or RUNTIMES[name] != "tfjs"])
    return found


def _together(programs: list[Program], runtimes: Sequence[str]) -> list[Result]:
    """Most of a small model's cost is fixed, so programs share one. Where it does not run, it is halved."""
    from conformance import trials

    if not programs or not runtimes:
        return []
    calls = [{f"h{at}_x": x for at, x in enumerate(row)} for row in zip(*(p.inputs() for p in programs), strict=True)]
    answers, errors = {}, {}
    try:
        optimized = trials.optimized([_lowered(program) for program in programs])
    except Exception as error:
        errors = dict.fromkeys(runtimes, error)
    for runtime in (runtime for runtime in runtimes if runtime not in errors):
        try:
            answers[runtime] = trials.answers(optimized, runtime, calls)
        except Exception as error:
            errors[runtime] = error
    found = []
    for at, program in enumerate(programs if answers else ()):
        wanted = [jax.jit(program.__call__, compiler_options=QUICK_TO_COMPILE)(x) for x in program.inputs()]
        for runtime, outputs in answers.items():
            got = [[each[f"h{at}_{name}"] for name in ("exact", "last")] for each in outputs]
            faults = list(_faults(got, wanted))
            found.append(Result(str(program.seed), runtime, "wrong" if faults else "right", "; ".join(faults)))
    if len(programs) == 1:
        return found + [trials.stopped(str(programs[0].seed), runtime, error) for runtime, error in errors.items()]
    halves = programs[: len(programs) // 2], programs[len(programs) // 2 :]
    return found + [result for half in halves for result in _together(half, list(errors))]


def _lowered(program: Program) -> Graph:
    shape = jax.export.symbolic_shape(f"batch, length, {WIDTH}") if program.dynamic else program.inputs()[0].shape
    jaxpr = jax.make_jaxpr(program.__call__)(jax.ShapeDtypeStruct(shape, program.dtype))
    x = ops.placeholder(program.dtype, tuple(size if isinstance(size, int) else None for size in shape))
    return Graph({"x": x}, dict(zip(("exact", "last"), lowering.lower(jaxpr, [x]), strict=True)))


def _faults(got: list[list[Array]], wanted: list[list[Array]]) -> Iterator[str]:
    for call, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        for output, (have, want) in enumerate(zip(ours, map(np.asarray, theirs), strict=True)):
            if have.shape != want.shape:
                yield f"output {output} of call {call} has the shape {have.shape}, not {want.shape}"
                continue
            rounds = output and want.dtype.kind == "f"
            slack = TOLERANCE * max(1, abs(want).max(initial=0)) if rounds else 0
            off = ~(abs(have - want) <= slack) if rounds else have != want
            if off.any():
                yield f"output {output} of call {call} has {have[off][0]} for {want[off][0]}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m conformance.random_programs", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--runtime", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    options = parser.parse_args()
    found: list[Result] = []
    seeds = range(options.first, options.first + options.count)
    for start in range(0, len(seeds), BATCH):
        for result in run(seeds[start : start + BATCH], options.runtime):
            found.append(result)
            if result.outcome != "right":
                print(f"seed {result.harness} {result.outcome} on {result.runtime}: {result.detail}", flush=True)
        jax.clear_caches()
    print(results.table(found))
    return int(any(result.outcome != "right" for result in found))


if __name__ == "__main__":
    sys.exit(main())
