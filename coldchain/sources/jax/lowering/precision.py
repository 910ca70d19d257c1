"""Programs that use 16-bit floats, rewritten to compute in float32.

A cast to 16 bits still rounds, unless 16-bit arithmetic reads its result: that arithmetic is widened, and its
operands with it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import lax

from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.dtypes import NARROW_FLOATS
from coldchain.sources.jax.lowering.program import FlatJaxpr, Slot, Step, flatten
from coldchain.sources.jax.lowering.rules.shapes import NO_EFFECT_ON_VALUES

MOVES = {
    *NO_EFFECT_ON_VALUES,
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "reshape"),
    *("rev", "select_n", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
}
CASTS = {"convert_element_type", "bitcast_convert_type"}
TYPE_PARAMS = ("dtype", "out_dtype", "preferred_element_type")


def in_float32(jaxpr: compat.Jaxpr) -> Callable[..., list[Any]] | None:
    """The program with its 16-bit arithmetic widened; None if it has none."""
    program = flatten(jaxpr)
    return _evaluator(program) if any(map(_computes_narrowly, program.all_steps())) else None


def widened(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """A jaxpr in which only casts see 16-bit floats."""
    program = flatten(jaxpr)
    if not any(map(_sees_narrow, program.all_steps())):
        return jaxpr
    avals = [slot.aval for slot in program.inputs]
    wide = [aval.update(dtype=np.dtype("float32")) if _is_narrow(aval.dtype) else aval for aval in avals]
    return jax.make_jaxpr(_evaluator(program))(*wide)


def _evaluator(program: FlatJaxpr) -> Callable[..., list[Any]]:
    computed_with: set[Slot] = set()
    for step in reversed(program.steps):
        if _computes_narrowly(step) or (step.name in MOVES and not computed_with.isdisjoint(step.results)):
            computed_with.update(step.operands)

    def apply(step: Step, operands: list[Any]) -> list[Any]:
        if step.name == "convert_element_type" and step.results[0] in computed_with:
            return step.bind(operands, new_dtype=_wide_type(step.params["new_dtype"]))
        if step.name == "bitcast_convert_type":
            operands = [lax.convert_element_type(operands[0], step.operands[0].aval.dtype)]
        changes = {name: _wide_param(name, param) for name, param in step.params.items()}
        return [_wide(result) for result in step.bind(operands, **changes)]

    def constant(slot: Slot) -> Any:
        return np.asarray(slot.value, np.float32) if _is_narrow(slot.aval.dtype) else slot.value

    return lambda *inputs: program.evaluate([_wide(x) for x in inputs], apply, constant)


def _wide_param(name: str, param: Any) -> Any:
    if name == "branches":
        return tuple(map(widened, param))
    if compat.is_jaxpr(param):
        wide = widened(compat.closed(param))
        return wide if isinstance(param, type(wide)) else wide.jaxpr
    return _wide_type(param) if name in TYPE_PARAMS else param


def _wide(x: Any) -> Any:
    return lax.convert_element_type(x, np.float32) if _is_narrow(jax.typeof(x).dtype) else x


def _wide_type(dtype: Any) -> Any:
    return np.dtype("float32") if _is_narrow(dtype) else dtype


def _computes_narrowly(step: Step) -> bool:
    return step.name not in MOVES and step.name not in CASTS and _sees_narrow(step)


def _sees_narrow(step: Step) -> bool:
    return any(_is_narrow(slot.aval.dtype) for slot in (*step.operands, *step.results))


@cache
def _is_narrow(dtype: Any) -> bool:
    return str(dtype) in NARROW_FLOATS
