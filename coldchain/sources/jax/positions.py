"""The bound that a table of positions sets, where a gather reads it. JAX does not fail past its end: it reads NaN."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

from coldchain.sources.jax.lowering.program import Slot, Step, flatten

Span = tuple[Any, Any]
"""The least and the greatest of an integer array's elements, as sizes."""

KEEPING = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy", "stop_gradient", "tile")


def bounds(jaxpr: Any) -> Iterator[str]:
    """Inequalities that keep counted positions within the tables that they are looked up in."""
    spans: dict[Slot, Span | None] = {}
    makers: dict[Slot, Step] = {}
    for step in flatten(jaxpr).all_steps():
        operands = [spans.get(slot) or _of_constant(slot) for slot in step.operands]
        if step.name == "gather" and operands[1]:
            yield from _within_table(step, operands[1][1])
        if len(step.results) == 1 and jax.numpy.issubdtype(step.results[0].aval.dtype, np.integer):
            spans[step.results[0]] = _span(step, operands, makers)
        makers |= dict.fromkeys(step.results, step)


def _within_table(step: Step, greatest: Any) -> Iterator[str]:
    axes, fill = step.params["dimension_numbers"].start_index_map, step.params["fill_value"]
    mode = step.params["mode"]
    is_filled_on_purpose = mode == lax.GatherScatterMode.FILL_OR_DROP and fill is not None and not math.isnan(fill)
    if len(axes) != 1 or mode == lax.GatherScatterMode.CLIP or is_filled_on_purpose:
        return
    last = step.operands[0].aval.shape[axes[0]] - step.params["slice_sizes"][axes[0]]
    if jax.export.is_symbolic_dim(greatest) and not jax.export.is_symbolic_dim(last):
        try:
            _ = greatest <= last
        except jax.errors.InconclusiveDimensionOperation:
            yield f"{greatest} <= {last}"


def _span(step: Step, operands: list[Span | None], makers: dict[Slot, Step]) -> Span | None:
    match step.name, operands:
        case "iota", _:
            return 0, step.params["shape"][step.params["dimension"]] - 1
        case "dim_as_value", _:
            return step.params["dim"], step.params["dim"]
        case name, [span, *_] if name in (*KEEPING, "convert_element_type"):
            return span
        case "add", [(low, high), (other_low, other_high)]:
            return low + other_low, high + other_high
        case "sub", [(low, high), (other_low, other_high)]:
            return low - other_high, high - other_low
        case "mul", [(low, high), (other_low, other_high)] if all(
            isinstance(least, int) and least >= 0 for least in (low, other_low)
        ):
            return low * other_low, high * other_high
        case "select_n", [_, span, _] if _counts_from_the_end(step, makers):
            return span
    return None


def _counts_from_the_end(step: Step, makers: dict[Slot, Step]) -> bool:
    """where(i < 0, i + size, i), which JAX puts before every lookup."""
    test = makers.get(step.operands[0])
    return bool(
        test and test.name == "lt" and test.operands[0] is step.operands[1] and _of_constant(test.operands[1]) == (0, 0)
    )


def _of_constant(slot: Slot) -> Span | None:
    if slot.value is None or not jax.numpy.issubdtype(slot.aval.dtype, np.integer) or not np.size(slot.value):
        return None
    return int(np.min(slot.value)), int(np.max(slot.value))
