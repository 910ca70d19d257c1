"""Work that depends on neither inputs nor weights, and that the runtimes do badly or not at all, is done here."""

import math
from collections.abc import Callable
from typing import Any

import jax

from coldchain.sources.jax.lowering.dtypes import fixed_shape
from coldchain.sources.jax.lowering.program import FlatJaxpr, Slot, Step, flatten, needed

PRECOMPUTED = {
    *("random_bits", "raw_bits", "random_split", "random_fold_in", "random_gamma", "random_poisson"),
    *("rng_bit_generator", "threefry2x32", "threefry4x32", "philox2x32", "philox4x32"),
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "lu", "qr", "schur", "svd", "tridiagonal"),
}
ONLY_AT_RUN_TIME = {"dim_as_value", "pure_callback", "ffi_call", "pallas_call", "rng_uniform"}


def remainder(program: FlatJaxpr) -> tuple[FlatJaxpr, list[Slot]]:
    """The program without its precomputed steps, and the results of those that it reads."""
    if not any(_anywhere(step, lambda inner: inner.name in PRECOMPUTED) for step in program.steps):
        return program, []
    known: set[Slot] = set()
    precomputed: set[Slot] = set()
    for step in program.steps:
        if all(slot in known or slot.value is not None for slot in step.operands) and not _anywhere(step, _varies):
            known.update(step.results)
            follows = not precomputed.isdisjoint(step.operands) and _size(step.results) <= _size(step.operands)
            if follows or _anywhere(step, lambda inner: inner.name in PRECOMPUTED):
                precomputed.update(step.results)
    steps = needed([step for step in program.steps if step.results[0] not in precomputed], program.outputs)
    read = dict.fromkeys([*(slot for step in steps for slot in step.operands), *program.outputs])
    return FlatJaxpr(program.inputs, steps, program.outputs), [slot for slot in read if slot in precomputed]


def precompute(program: FlatJaxpr) -> tuple[FlatJaxpr, dict[Slot, Any]]:
    """The remainder, and the values that it reads."""
    rest, wanted = remainder(program)
    if not wanted:
        return rest, {}
    part = FlatJaxpr([], needed(program.steps, wanted), wanted)
    values = jax.jit(lambda: part.evaluate([], Step.bind, lambda slot: slot.value))()  # one compilation for all
    return rest, dict(zip(wanted, values, strict=True))


def _anywhere(step: Step, test: Callable[[Step], bool]) -> bool:
    return test(step) or any(test(inner) for jaxpr in step.jaxprs() for inner in flatten(jaxpr).all_steps())


def _varies(step: Step) -> bool:
    if step.name in ONLY_AT_RUN_TIME or step.name.startswith("coldchain") or step.equation.effects:
        return True
    return jax.export.is_symbolic_dim(step.params.get("length", 0)) or any(
        None in fixed_shape(slot.aval) for slot in step.results
    )


def _size(slots: list[Slot]) -> int:
    return max(math.prod(slot.aval.shape) for slot in slots)
