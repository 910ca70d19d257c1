"""Primitives that only move data, or make it from a shape."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import constants, ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering import compat, dtypes
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.base import (
    Array,
    Shape,
    identity,
    in_jax,
    is_dynamic,
    native,
    replaced,
    traced,
)

LARGEST_CONSTANT_RANGE = 4096
NO_EFFECT_ON_VALUES = (
    *("copy", "device_put", "layout_constraint", "name", "optimization_barrier", "random_clone", "relayout"),
    *("reshard", "sharding_constraint", "stage", "stop_gradient", "with_memory_space_constraint"),
)


def _reshape(site: Site, x: Value, *, dimensions: Sequence[int] | None, **_: Any) -> Value:
    return ops.reshape(ops.transpose(x, dimensions or ()), site.sizes(site.result.shape))


def _broadcast(site: Site, x: Value, *, shape: Shape, broadcast_dimensions: Sequence[int], **_: Any) -> Value:
    x = ops.transpose(x, np.argsort(broadcast_dimensions).tolist())
    sizes = dict(zip(broadcast_dimensions, site.operands[0].shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    if aligned == tuple(shape):
        return ops.reshape(x, site.sizes(shape))
    return ops.broadcast_to(ops.reshape(x, site.sizes(aligned)) if x.rank else x, site.sizes(shape))


def _iota(site: Site, *, dtype: Any, shape: Shape, dimension: int, **_: Any) -> Any:
    if len(shape) > 1 or dtype != np.int32:
        return traced(site, _counting, [], {"dtype": dtype, "shape": shape, "axis": dimension})
    (size,) = site.sizes(shape)
    if not isinstance(size, Value) and size <= LARGEST_CONSTANT_RANGE:
        return ops.count(0, size)
    return ops.emit("Range", [ops.scalar(0), ops.scalar(size), ops.scalar(1)], "int32", ops.shape_from([size]))


def _size(site: Site, size: compat.Dimension) -> Value:
    return ops.cast(ops.scalar(*site.sizes([size])), dtypes.held_as(site.result.dtype))


def _counting(*, dtype: Any, shape: Shape, axis: int) -> Array:
    return lax.broadcast_in_dim(lax.iota(np.int32, shape[axis]).astype(dtype), shape, [axis])


def _slice(site: Site, x: Value, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Value:
    whole, shape = site.operands[0].shape, site.result.shape
    if shape == whole:
        return x
    if strides is None or all(stride == 1 for stride in strides):
        bounds = zip(shape, limit_indices, whole, strict=True)
        sizes = [-1 if is_dynamic(size) and limit == end else size for size, limit, end in bounds]
        op, operands = "Slice", [start_indices, sizes]
    else:
        op, operands = "StridedSlice", [start_indices, limit_indices, strides]
    vectors = [ops.vector(site.sizes(operand)) for operand in operands]
    return ops.emit(op, [x, *vectors], x.dtype, dtypes.fixed_shape(site.result))


def _concatenate(site: Site, *pieces: Value, dimension: int) -> Value:
    return ops.concat([piece for piece in pieces if piece.shape[dimension] != 0], dimension)


def _split(x: Array, *, sizes: Shape, axis: int) -> list[Array]:
    ends = accumulate(sizes)
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, ends, strict=True)]


def _stack(*pieces: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(piece, [axis]) for piece in pieces], axis)


def _unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _tile(x: Array, *, reps: Shape) -> Array:
    for axis, count in enumerate(reps):
        if count != 1:
            size = x.shape[axis]
            copies = jnp.broadcast_to(lax.expand_dims(x, [axis]), replaced(x.shape, axis, count, size))
            x = copies.reshape(replaced(x.shape, axis, count * size))
    return x


def _reverse(site: Site, x: Value, *, dimensions: Sequence[int]) -> Value:
    for axis in dimensions:
        x = ops.emit("ReverseV2", [x, ops.vector([axis])], x.dtype, x.shape)
    return x


def _pad(site: Site, x: Value, value: Value, *, padding_config: Sequence[Shape]) -> Any:
    if 0 in x.shape:
        return ops.broadcast_to(value, site.sizes(site.result.shape))
    params = {"config": tuple(padding_config), "with_zero": constants.scalar(value) == 0}
    return traced(site, _padded, [x, value], params)


def _padded(x: Array, value: Array, *, config: Sequence[Shape], with_zero: bool) -> Array:
    def extended(x: Array, edges: Sequence[Shape]) -> Array:
        amounts = tuple(amount for pair in edges for amount in pair)
        if all(amount == 0 for amount in amounts):
            return x
        shape = [size + low + high for size, (low, high) in zip(x.shape, edges, strict=True)]
        matrix = jnp.array(edges, np.int32) if is_dynamic(*amounts) else np.array(edges, np.int32)
        return native("Pad", x, matrix, shape=shape) if with_zero else native("PadV2", x, matrix, value, shape=shape)

    edges = []
    for axis, (low, high, interior) in enumerate(config):
        if interior != 0:  # pad after every element, and take back what follows the last
            size, column = x.shape[axis], lax.expand_dims(x, [axis + 1])
            spread = extended(column, [(0, interior if index == axis + 1 else 0) for index in range(column.ndim)])
            x, high = spread.reshape(replaced(x.shape, axis, size * (interior + 1))), high - interior
        edges.append((low, high))
    x = extended(x, [(_positive(low), _positive(high)) for low, high in edges])
    starts = [_positive(-low) for low, _ in edges]
    return lax.slice(x, starts, [size - _positive(-high) for size, (_, high) in zip(x.shape, edges, strict=True)])


def _positive(size: compat.Dimension) -> compat.Dimension:
    return jax.core.max_dim(size, 0)


def _resize_bilinear(site: Site, x: Value, **_: Any) -> Value:
    size, shape = ops.vector(site.sizes(site.result.shape[1:3])), dtypes.fixed_shape(site.result)
    return ops.emit("ResizeBilinear", [x, size], x.dtype, shape, align_corners=False, half_pixel_centers=True)


def _shrink_bilinear(site: Site, x: Value, **_: Any) -> Value:
    """By a whole factor, each axis is averaged under a triangle, whose part beyond the edge does not count."""
    for axis in (1, 2):
        old, new = site.operands[0].shape[axis], site.result.shape[axis]
        if (factor := old // new) > 1:
            taps = np.arange(-(factor // 2), factor + factor // 2)
            triangle = factor - abs(taps - (factor - 1) / 2)
            places = np.arange(new)[:, None] * factor + taps
            share = ((places >= 0) & (places < old)) @ triangle / triangle.sum()
            window = np.expand_dims(np.tile(triangle / triangle.sum(), (x.shape[3] or 0, 1)).T, (2 - axis, 3))
            strides = [factor if at == axis else 1 for at in range(4)]
            x = ops.apply("DepthwiseConv2dNative", x, ops.const(window, "float32"), strides=strides, padding="SAME")
            x = ops.mul(x, (1 / share).reshape(-1, *[1] * (3 - axis)))
    return x


PART_BY_PART: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "squeeze": lambda site, x, **_: ops.reshape(x, site.sizes(site.result.shape)),
    "transpose": lambda site, x, *, permutation: ops.transpose(x, permutation),
}

ANY_TYPE: dict[str, Rule] = {
    **dict.fromkeys(NO_EFFECT_ON_VALUES, identity),
    **dict.fromkeys(("empty", "empty2", "zeros_like"), lambda site, *_, **__: site.zeros(site.result)),
    "dim_as_value": lambda site, *, dim: _size(site, dim),
    "dimension_size": lambda site, x, *, dimension: _size(site, site.operands[0].shape[dimension]),
    "iota": _iota,
    "coldchain_resize_bilinear": _resize_bilinear,
    "coldchain_shrink_bilinear": _shrink_bilinear,
    "split": in_jax(_split),
    "stack": in_jax(_stack),
    "tile": in_jax(_tile),
    "unstack": in_jax(_unstack),
}
