"""Gather, scatter and dynamic slices. A runtime never gets an index that is out of range.

The axes that indices move along are merged into one, so that a gather is one GatherV2 and a scatter one ScatterNd.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import blocks
from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.interpreter import Rule
from coldchain.sources.jax.lowering.rules.base import (
    INT_MAX,
    Array,
    Shape,
    along,
    arange,
    column,
    elementwise_function,
    formula,
    held,
    highest,
    in_jax,
    int32,
    native,
    take,
)
from coldchain.sources.jax.lowering.rules.reductions import running
from coldchain.sources.jax.lowering.rules.sorting import ranking

Mode = lax.GatherScatterMode
Merge = Callable[[Array, Array, Array, bool], Array]
"""Takes a table [R, C], a row in [0, R] for each update (R drops it), the updates [N, C], and whether rows differ."""


@dataclass
class Windows:
    """Where some windows lie in an array."""

    axes: list[int]  # those along which they move
    rows: Array  # [windows, elements]: positions within those axes, merged; of windows pushed into range
    inside: Array  # [windows]: which were in range as they stood


def locate(shape: Shape, sizes: Shape, indices: Array, indexed: Sequence[int], batched: dict[int, int]) -> Windows:
    """The last axis of `indices` refers to the `indexed` axes; `batched` pairs others with its leading axes."""
    batch, count = indices.shape[:-1], math.prod(indices.shape[:-1])
    columns = _as_int32(indices).reshape(count, len(indexed))
    starts, checks = {}, []
    for place, axis in enumerate(indexed):
        start = lax.index_in_dim(columns, place, 1, keepdims=False)
        pushed = _clamped(start, shape[axis] - sizes[axis])
        checks.append(pushed == start)
        if sizes[axis] != shape[axis]:
            starts[axis] = pushed
    for axis, batch_axis in batched.items():
        starts[axis] = lax.broadcasted_iota(np.int32, batch, batch_axis).reshape(count)
    axes = [axis for axis in range(len(shape)) if axis in starts or sizes[axis] != shape[axis]]
    strides = {axis: math.prod(shape[later] for later in axes if later > axis) for axis in axes}
    steps = [_scaled(start, strides[axis]) for axis, start in starts.items()]
    rows = column(reduce(lax.add, steps) if steps else jnp.zeros(count, np.int32))
    if any(sizes[axis] != 1 for axis in axes):
        rows += grid([sizes[axis] for axis in axes], list(strides.values()))
    return Windows(axes, rows, reduce(lax.bitwise_and, checks) if checks else jnp.ones(count, bool))


def grid(sizes: Shape, strides: Shape) -> Array:
    """The flat positions of a block's elements."""
    positions = jnp.zeros(1, np.int32)
    for size, stride in zip(sizes, strides, strict=True):
        positions = (column(positions) + _scaled(arange(size), stride)).ravel()
    return positions


def add_rows(count: compat.Dimension, rows: Array, updates: Array) -> Array:
    """The sum of the updates to each of `count` rows. Row `count` is dropped."""
    if jnp.iscomplexobj(updates):
        return lax.complex(add_rows(count, rows, updates.real), add_rows(count, rows, updates.imag))
    shape = (count + 1, *updates.shape[1:])
    terms = updates if jnp.issubdtype(updates.dtype, np.inexact) else held(updates)
    total = native("ScatterNd", column(rows), terms, shape, shape=shape, dtype=terms.dtype)
    return lax.slice_in_dim(total, 0, count).astype(updates.dtype)


def _scaled(x: Array, factor: compat.Dimension) -> Array:
    return x if factor == 1 else x * int32(factor)


def _as_int32(indices: Array) -> Array:
    """What is out of range stays so."""
    if indices.dtype == np.int64:
        indices = lax.clamp(np.int64(-1), indices, np.int64(INT_MAX))
    return (lax.min(indices, np.uint32(INT_MAX)) if indices.dtype == np.uint32 else indices).astype(np.int32)


def _clamped(start: Array, last: compat.Dimension) -> Array:
    return lax.min(lax.max(_as_int32(start), np.int32(0)), int32(last))


def _gather(
    x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Shape, mode: Any, fill_value: Any, **_: Any
) -> Array:
    numbers, batch = dimension_numbers, indices.shape[:-1]
    if mode == Mode.FILL_OR_DROP and indices.dtype == np.int64:
        indices = indices.astype(np.int32)  # as JAX does in this mode alone
    batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    windows = locate(x.shape, slice_sizes, indices, numbers.start_index_map, batched)
    at = windows.axes[0] if windows.axes else 0
    before, after = list(range(at)), [axis for axis in range(at, x.ndim) if axis not in windows.axes]
    merged = [*x.shape[:at], math.prod(x.shape[axis] for axis in windows.axes), *(x.shape[axis] for axis in after)]
    picked = take(x.transpose(*before, *windows.axes, *after).reshape(merged), windows.rows.ravel(), at)
    if mode == Mode.FILL_OR_DROP:
        inside = jnp.broadcast_to(column(windows.inside), windows.rows.shape).ravel()
        picked = _filled(picked, along(inside, at, picked.ndim), fill_value)

    # Name the axes of what was picked, and of the result: an operand's axis by its number, and batch axes after those.
    offsets = [axis for axis in range(x.ndim) if axis not in (*numbers.collapsed_slice_dims, *batched)]
    batch_axes, sizes = list(range(x.ndim, x.ndim + len(batch))), (*slice_sizes, *batch)
    have = [axis for axis in (*before, *batch_axes, *windows.axes, *after) if axis in offsets or axis >= x.ndim]
    want = [(offsets if place in numbers.offset_dims else batch_axes).pop(0) for place in range(len(have))]
    return picked.reshape([sizes[axis] for axis in have]).transpose([have.index(axis) for axis in want])


def _filled(x: Array, inside: Array, fill: Any) -> Array:
    if not jnp.issubdtype(x.dtype, np.inexact):
        fill = highest(x.dtype) if fill is None else fill
    elif fill is None or np.isnan(fill):  # cheaper than a select, which some runtimes first broadcast
        return x * jnp.where(inside, np.float32(1), np.float32(np.nan))
    return jnp.where(inside, x, np.array(fill, x.dtype))


def _scatter(
    merge: Merge, x: Array, indices: Array, updates: Array, *, dimension_numbers: Any, mode: Any, **params: Any
) -> Array:
    if updates.size == 0:
        return x
    numbers = dimension_numbers
    batched = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    spanned = [axis for axis in range(x.ndim) if axis not in (*numbers.inserted_window_dims, *batched)]
    update_axis = dict(zip(spanned, numbers.update_window_dims, strict=True))
    sizes = [updates.shape[update_axis[axis]] if axis in spanned else 1 for axis in range(x.ndim)]
    windows = locate(x.shape, sizes, indices, numbers.scatter_dims_to_operand_dims, batched)

    order = [*windows.axes, *(axis for axis in range(x.ndim) if axis not in windows.axes)]
    moved, moving = x.transpose(order), len(windows.axes)
    table = moved.reshape(math.prod(moved.shape[:moving]), math.prod(moved.shape[moving:]))
    rows = windows.rows if mode == Mode.CLIP else jnp.where(column(windows.inside), windows.rows, int32(table.shape[0]))
    leading = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    updates = updates.transpose(*leading, *(update_axis[axis] for axis in order if axis in spanned))
    distinct = rows.shape[0] == 1 or (params["unique_indices"] and mode != Mode.CLIP)
    table = merge(table, rows.ravel(), updates.reshape(rows.size, table.shape[1]), distinct)
    return table.reshape(moved.shape).transpose(np.argsort(order).tolist())


def _summed(sign: Callable[[Array, Array], Array]) -> Merge:
    return lambda table, rows, updates, _: sign(table, add_rows(table.shape[0], rows, updates))


def _combined(combine: Callable[[Array, Array], Array] | None) -> Merge:
    """Updates to one row are brought together by a sort. With no `combine`, the last of them wins, as on a CPU."""

    def merge(table: Array, rows: Array, updates: Array, distinct: bool) -> Array:
        count, dropped = rows.shape[0], int32(table.shape[0])
        sources = arange(count)
        if not distinct:
            order = ranking(rows.reshape(1, count), count, descending=False).ravel()
            rows = take(rows, order)
            if combine is None:
                sources = order
            else:
                updates = running(partial(_within_row, combine), [column(rows), take(updates, order)], 0)[1]
            following = lax.pad(rows, np.int32(-1), [(-1, 1, 0)])
            rows = jnp.where(rows != following, rows, dropped)
        source = add_rows(table.shape[0], rows, sources + 1) - 1
        update = take(updates, _clamped(source, count - 1))
        return jnp.where(column(source) >= 0, update if combine is None else combine(table, update), table)

    return merge


def _within_row(combine: Any, row: Array, earlier: Array, next_row: Array, later: Array) -> list[Array]:
    return [next_row, jnp.where(row == next_row, combine(earlier, later), later)]


def _set_or_apply(*operands: Array, update_jaxpr: Any, update_consts: Sequence[Any], **params: Any) -> Array:
    if update_jaxpr is None or list(update_jaxpr.outvars) == list(update_jaxpr.invars[1:]):
        _, indices, updates = operands
        is_one = math.prod(indices.shape[:-1]) == 1 and not params["dimension_numbers"].operand_batching_dims
        assign = _set_one_window if is_one and updates.size != 0 else partial(_scatter, _combined(None))
        return assign(*operands, **params)
    function = elementwise_function(update_jaxpr, update_consts)

    def apply(table: Array, rows: Array, *_: Any) -> Array:
        """`x.at[i].apply(f)` has no updates, and applies f as often as an index occurs."""
        hits = column(add_rows(table.shape[0], rows, jnp.ones_like(rows)))
        return lax.fori_loop(0, hits.max(), lambda i, x: jnp.where(hits > i, function(x, x)[0], x), table)

    return _scatter(apply, *operands, **params)


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Shape) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:  # unlike a Slice, a gather has a fixed shape in every runtime
            x = take(x, _clamped(start, x.shape[axis] - size) + arange(size), axis)
    return x


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    if update.size == 0:
        return x
    cut = [axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]]
    if not cut:
        return update
    begin, end = [np.int32(0)] * x.ndim, [np.int32(0)] * x.ndim
    for axis in cut:
        begin[axis] = _clamped(starts[axis], x.shape[axis] - update.shape[axis])
        end[axis] = begin[axis] + int32(update.shape[axis])
    bounds = [native("Pack", *items, shape=[x.ndim], axis=0) for items in (begin, end)]
    return native(blocks.OP, x, *bounds, (1,) * x.ndim, update, shape=x.shape, **blocks.attributes(cut, x.ndim))


def _set_one_window(x: Array, indices: Array, updates: Array, *, dimension_numbers: Any, mode: Any, **_: Any) -> Array:
    """`x.at[layer, :, position].set(row)` is an update of one block, with its old values where it is out of range."""
    numbers, sizes = dimension_numbers, iter(updates.shape[axis] for axis in dimension_numbers.update_window_dims)
    block = updates.reshape([1 if axis in numbers.inserted_window_dims else next(sizes) for axis in range(x.ndim)])
    starts, checks, listed = [np.int32(0)] * x.ndim, [], _as_int32(indices).ravel()
    for place, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        starts[axis] = lax.index_in_dim(listed, place, keepdims=False)
        checks.append(_clamped(starts[axis], x.shape[axis] - block.shape[axis]) == starts[axis])
    if checks and mode != Mode.CLIP:
        block = jnp.where(reduce(lax.bitwise_and, checks), block, _dynamic_slice(x, *starts, slice_sizes=block.shape))
    return _dynamic_update_slice(x, block, *starts)


def _scattering(merge: Merge) -> Rule:
    return in_jax(partial(_scatter, merge))


ANY_TYPE: dict[str, Rule] = {
    "dynamic_slice": in_jax(_dynamic_slice),
    "dynamic_update_slice": formula(_dynamic_update_slice),
    "scatter": in_jax(_set_or_apply),
}

NUMBERS: dict[str, Rule] = {
    "scatter-add": _scattering(_summed(jnp.add)),
    "scatter-mul": _scattering(_combined(jnp.multiply)),
    "scatter-sub": _scattering(_summed(lax.sub)),
}

RULES: dict[str, Rule] = {
    "scatter-max": _scattering(_combined(lax.max)),
    "scatter-min": _scattering(_combined(lax.min)),
}

PART_BY_PART: dict[str, Rule] = {"gather": in_jax(_gather)}
