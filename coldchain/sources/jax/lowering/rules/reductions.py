"""Reductions along axes, and their running forms."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering import compat, dtypes
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.base import (
    INT_MIN,
    Array,
    along,
    arange,
    elementwise_function,
    highest,
    in_jax,
    int32,
    is_dynamic,
    lowest,
    native,
    replaced,
    take,
)
from coldchain.sources.jax.lowering.rules.integers import ordered, wrapped

Combine = Callable[..., Sequence[Array]]
"""Takes some earlier arrays and as many later ones, and gives as many."""


def running(combine: Combine, arrays: Sequence[Array], axis: int) -> list[Array]:
    """Every prefix along an axis, combined, in log(n) rounds that each double the reach."""
    size = arrays[0].shape[axis]

    def double(reach: Array, arrays: list[Array]) -> list[Array]:
        source = arange(size) - reach
        combined = combine(*(take(x, jnp.maximum(source, 0), axis) for x in arrays), *arrays)
        reached = along(source >= 0, axis, arrays[0].ndim)
        return [jnp.where(reached, new, old) for new, old in zip(combined, arrays, strict=True)]

    if is_dynamic(size):
        start = (np.int32(1), list(arrays))
        return list(lax.while_loop(lambda s: s[0] < int32(size), lambda s: (2 * s[0], double(*s)), start)[1])
    for power in range((size - 1).bit_length()):
        arrays = double(np.int32(1 << power), list(arrays))
    return list(arrays)


def fold(combine: Combine, arrays: Sequence[Array], initial: Sequence[Array], axes: Sequence[int]) -> list[Array]:
    """A reduction that no op does."""
    kept = [axis for axis in range(arrays[0].ndim) if axis not in axes]
    shape, size = [arrays[0].shape[axis] for axis in kept], math.prod(arrays[0].shape[axis] for axis in axes)
    starts = [jnp.broadcast_to(value, shape) for value in initial]
    if size == 0:
        return starts
    rows = [x.transpose(*sorted(axes), *kept).reshape(size, math.prod(shape)) for x in arrays]
    if is_dynamic(size):
        rows, size = [take(x, int32(size - 1)[None]) for x in running(combine, rows, 0)], 1
    while size > 1:
        even = size - size % 2
        pairs = combine(*(x[0:even:2] for x in rows), *(x[1:even:2] for x in rows))
        rows, size = [jnp.concatenate([new, x[even:]]) for new, x in zip(pairs, rows, strict=True)], (size + 1) // 2
    return list(combine(*starts, *(x.reshape(shape) for x in rows)))


def _reduction(op: str, empty: Callable[[Any], Any]) -> Rule:
    def rule(site: Site, x: Value, *, axes: Sequence[int], **_: Any) -> Any:
        dtype = site.result.dtype
        if not axes:
            return x
        if 0 in x.shape:
            return ops.broadcast_to(dtypes.constant(empty(dtype), dtype), site.sizes(site.result.shape))
        if dtype == np.uint32 and op in ("Max", "Min"):
            return ops.add(ops.reduce(op, ops.add(x, INT_MIN), sorted(axes)), INT_MIN)
        result = ops.reduce(op, x, sorted(axes))
        return wrapped(result, dtype) if x.dtype == "int32" and op in ("Sum", "Prod") else result

    return rule


def _folding(combine: Callable[[Array, Array], Array], initial: int) -> Rule:
    def reduce(x: Array, *, axes: Sequence[int], **_: Any) -> list[Array]:
        return fold(lambda a, b: [combine(a, b)], [x], [np.array(initial).astype(x.dtype)], axes)

    return in_jax(reduce)


def _reduce(*operands: Array, jaxpr: compat.Jaxpr, dimensions: Sequence[int], **_: Any) -> list[Array]:
    count = len(operands) // 2
    return fold(elementwise_function(jaxpr), operands[:count], operands[count:], dimensions)


def _arg_extreme(op: str, x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array:
    """The first NaN, or else the first of the extremes."""
    (axis,) = axes

    def position(op: str, x: Array) -> Array:
        return native(op, x, np.int32(axis), shape=replaced(x.shape, axis), dtype=np.dtype("int32"))

    if not jnp.issubdtype(x.dtype, np.floating):
        return position(op, ordered(x)).astype(index_dtype)
    nans = jnp.isnan(x).astype(np.float32)
    return jnp.where(nans.max(axis) > 0, position("ArgMax", nans), position(op, x)).astype(index_dtype)


def _cumsum(site: Site, x: Value, *, axis: int, reverse: bool) -> Value:
    total = ops.emit("Cumsum", [x, ops.scalar(axis)], x.dtype, x.shape, exclusive=False, reverse=reverse)
    return wrapped(total, site.result.dtype) if x.dtype == "int32" else total


def _cumulative(combine: Callable[[Array, Array], Array]) -> Rule:
    def accumulate(x: Array, *, axis: int, reverse: bool) -> Array:
        flipped = [axis] if reverse else []
        return lax.rev(running(lambda a, b: [combine(a, b)], [lax.rev(x, flipped)], axis)[0], flipped)

    return in_jax(accumulate)


RULES: dict[str, Rule] = {
    "argmax": in_jax(partial(_arg_extreme, "ArgMax")),
    "argmin": in_jax(partial(_arg_extreme, "ArgMin")),
    "cumlogsumexp": _cumulative(jnp.logaddexp),
    "cummax": _cumulative(lax.max),
    "cummin": _cumulative(lax.min),
    "cumsum": _cumsum,
    "reduce_and": _folding(lax.bitwise_and, -1),
    "reduce_max": _reduction("Max", lowest),
    "reduce_min": _reduction("Min", highest),
    "reduce_or": _folding(lax.bitwise_or, 0),
    "reduce_prod": _reduction("Prod", lambda dtype: 1),
    "reduce_sum": _reduction("Sum", lambda dtype: 0),
    "reduce_xor": _folding(lax.bitwise_xor, 0),
}

BOOL: dict[str, Rule] = {
    **dict.fromkeys(("reduce_and", "reduce_min"), _reduction("All", highest)),
    **dict.fromkeys(("reduce_or", "reduce_max"), _reduction("Any", lowest)),
}

NUMBERS: dict[str, Rule] = {"cumprod": _cumulative(lax.mul), "reduce": in_jax(_reduce)}

COMPLEX: dict[str, Rule] = {"reduce_prod": _folding(lax.mul, 1)}
