"""Axes that are empty at some sizes, as `x[:, 3:]` is.

Runtimes carry an empty tensor through most ops. But they fail, or make numbers up, when they reduce over one or when
a window does not fit. So such an axis is padded first, with what does not change the result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from coldchain.sources.jax.lowering.dimensions import may_be_zero
from coldchain.sources.jax.lowering.interpreter import Rule
from coldchain.sources.jax.lowering.program import Step
from coldchain.sources.jax.lowering.rules.base import Array, formula, highest, lowest
from coldchain.sources.jax.lowering.rules.convolution import Axis, sliding

NEUTRAL: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("reduce_sum", "reduce_or", "reduce_xor", "dot_general"), lambda dtype: 0),
    "reduce_prod": lambda dtype: 1,
    "reduce_and": lambda dtype: ~jnp.zeros((), dtype),
    "reduce_max": lowest,
    "reduce_min": highest,
}


def protection(step: Step) -> Rule | None:
    """The rule for a step that might meet an empty axis."""
    if any(reduced_empty_axes(step)):
        return formula(partial(_reduce, step))
    return formula(partial(_slide, step)) if unfitting_windows(step) else None


def reduced_empty_axes(step: Step) -> list[list[int]]:
    """For each operand."""
    if step.name not in NEUTRAL:
        return []
    reduced = step.params["dimension_numbers"][0] if step.name == "dot_general" else [step.params["axes"]]
    pairs = zip(step.operands, reduced, strict=True)
    return [[axis for axis in axes if may_be_zero(slot.aval.shape[axis])] for slot, axes in pairs]


def unfitting_windows(step: Step) -> dict[int, tuple[Axis, Any]]:
    """By axis of the operand, each window that may have no position, and how many it has."""
    params = step.params
    if step.name == "conv_general_dilated":
        (_, _, *axes), (_, _, *kernel_axes), (_, _, *result_axes) = params["dimension_numbers"]
        taps = [step.operands[1].aval.shape[axis] for axis in kernel_axes]
    elif step.name.startswith("reduce_window"):
        axes = result_axes = list(range(step.results[0].aval.ndim))
        taps = params["window_dimensions"]
    else:
        return {}
    counts = [step.results[0].aval.shape[axis] for axis in result_axes]
    windows = zip(axes, sliding(taps, params), counts, strict=True)
    return {axis: (window, count) for axis, window, count in windows if may_be_zero(count)}


def _reduce(step: Step, *operands: Array) -> list[Array]:
    pairs = zip(operands, reduced_empty_axes(step), strict=True)
    return step.bind([_longer(x, dict.fromkeys(axes, 1), NEUTRAL[step.name](x.dtype)) for x, axes in pairs])


def _slide(step: Step, *operands: Array) -> list[Array]:
    """One position is computed where there is none, and cut off again."""
    shape = operands[0].shape
    missing = {}
    for axis, (window, _) in unfitting_windows(step).items():
        spaced = jax.core.max_dim((shape[axis] - 1) * window.spacing + 1, 0)
        missing[axis] = jax.core.max_dim(window.span - window.low - window.high - spaced, 0)
    slid = len(step.results)  # the other operands are a kernel, or initial values
    results = step.bind([*(_longer(x, missing, 0) for x in operands[:slid]), *operands[slid:]])
    return [lax.slice(y, [0] * y.ndim, slot.aval.shape) for y, slot in zip(results, step.results, strict=True)]


def _longer(x: Array, by: dict[int, Any], value: Any) -> Array:
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, by.get(axis, 0), 0) for axis in range(x.ndim)])
