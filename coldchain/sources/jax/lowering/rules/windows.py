"""Reductions over sliding windows, and their derivatives."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.interpreter import Rule
from coldchain.sources.jax.lowering.rules.base import (
    Array,
    Shape,
    arange,
    column,
    elementwise_function,
    highest,
    in_jax,
    is_dynamic,
    lowest,
    native,
    take,
)
from coldchain.sources.jax.lowering.rules.convolution import Axis, output_shape, padded, sliding
from coldchain.sources.jax.lowering.rules.indexing import add_rows, grid
from coldchain.sources.jax.lowering.rules.reductions import fold


class Sliding:
    """Windows over an array, seen as an image [batch, *space, channels] whose space is where they slide."""

    def __init__(self, shape: Shape, params: dict[str, Any]) -> None:
        every = sliding(params["window_dimensions"], params)
        moving = [index for index, axis in enumerate(every) if axis != Axis()]
        first, end = (moving[0], moving[-1] + 1) if moving else (0, 0)
        self.axes = every[first:end]
        self.image_shape = (math.prod(shape[:first]), *shape[first:end], math.prod(shape[end:]))
        self.result_shape = tuple(map(Axis.positions, every, shape))

    def padded(self, x: Array, value: Any) -> Array:
        return padded(x.reshape(self.image_shape), self.axes, value)

    def positions(self, image: Array) -> Array:
        """[windows, taps]: where each tap lies in the flattened space of a padded image."""
        space = image.shape[1:-1]
        steps = [(axis, math.prod(space[index + 1 :])) for index, axis in enumerate(self.axes)]
        counts = [axis.unpadded().positions(size) for axis, size in zip(self.axes, space, strict=True)]
        corners = grid(counts, [axis.stride * step for axis, step in steps])
        return column(corners) + grid([axis.taps for axis in self.axes], [axis.dilation * step for axis, step in steps])

    def patches(self, x: Array, value: Any) -> Array:
        """[batch, windows, taps, channels]"""
        image = self.padded(x, value)
        flat = image.reshape(image.shape[0], math.prod(image.shape[1:-1]), image.shape[-1])
        return take(flat, self.positions(image), 1)


def _pool(op: str, x: Array, **params: Any) -> Array:
    """By a pooling op where one fits, and else by gathering each window."""
    windows = Sliding(x.shape, params)
    neutral = {"sum": 0, "max": lowest(x.dtype), "min": highest(x.dtype)}[op]
    if not _fits_pooling(x, windows.axes):
        reduce = {"sum": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}[op]
        return reduce(windows.patches(x, neutral), [2]).reshape(windows.result_shape)
    if op == "min":
        return -_pool("max", -x, **params)
    image = x.reshape(windows.image_shape)
    return _pool_in_any_rank(op, image, windows.axes, neutral).reshape(windows.result_shape)


def _fits_pooling(x: Array, axes: Sequence[Axis]) -> bool:
    plain = all(axis.spacing == axis.dilation == 1 and not is_dynamic(axis.taps) for axis in axes)
    if not plain or x.size == 0 or not jnp.issubdtype(x.dtype, np.floating):
        return False
    # A window of nothing but padding would come out finite.
    return all(is_dynamic(edge) or edge < axis.taps for axis in axes for edge in (axis.low, axis.high))


def _pool_in_any_rank(op: str, image: Array, axes: Sequence[Axis], neutral: Any) -> Array:
    shape = output_shape(image, axes, image.shape[-1])
    if all(axis.taps == 1 for axis in axes):
        image = padded(image, axes, neutral)
        return lax.slice(image, [0] * image.ndim, image.shape, (1, *(axis.stride for axis in axes), 1))
    if len(axes) == 1:
        return _pool_in_any_rank(op, lax.expand_dims(image, [1]), [Axis(), *axes], neutral).reshape(shape)
    if len(axes) > 2:  # first along the first axis, then along the rest
        rows = _pool_in_any_rank(op, image.reshape(*image.shape[:2], math.prod(image.shape[2:])), axes[:1], neutral)
        rows = rows.reshape(shape[0] * shape[1], *image.shape[2:])
        return _pool_in_any_rank(op, rows, axes[1:], neutral).reshape(shape)
    padding = "SAME"  # of no use for sums, as AvgPool does not count it
    unpadded = all(axis.edges == (0, 0, 0) for axis in axes)
    if op == "sum" or unpadded or not all(map(Axis.pads_as_same, axes, image.shape[1:3])):
        image, padding = padded(image, axes, neutral), "VALID"
    taps, strides = (1, *(axis.taps for axis in axes), 1), (1, *(axis.stride for axis in axes), 1)
    pool = partial(native, shape=shape, ksize=taps, strides=strides, padding=padding, data_format="NHWC")
    return pool("MaxPool", image) if op == "max" else pool("AvgPool", image) * math.prod(taps)


def _reduce_window(*operands: Array, jaxpr: compat.Jaxpr, consts: Sequence[Any], **params: Any) -> list[Array]:
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    windows = Sliding(arrays[0].shape, params)
    patches = [windows.patches(x, value) for x, value in zip(arrays, initial, strict=True)]
    return [y.reshape(windows.result_shape) for y in fold(elementwise_function(jaxpr, consts), patches, initial, [2])]


def _chosen(windows: Sliding, x: Array, select_prim: Any) -> Array:
    """A mask of the first extreme in each of the patches of x."""
    largest = select_prim.name == "ge"
    neutral = lowest(x.dtype) if largest else highest(x.dtype)
    patches = windows.patches(x, neutral)
    best = (lax.argmax if largest else lax.argmin)(patches, 2, np.int32)
    return lax.expand_dims(best, [2]) == column(arange(patches.shape[2]))


def _select_and_gather_add(tangent: Array, x: Array, *, select_prim: Any, **params: Any) -> Array:
    windows = Sliding(x.shape, params)
    chosen = _chosen(windows, x, select_prim)
    return lax.reduce_sum(jnp.where(chosen, windows.patches(tangent, 0), 0), [2]).reshape(windows.result_shape)


def _select_and_scatter_add(source: Array, x: Array, *, select_prim: Any, **params: Any) -> Array:
    """Each element of `source` goes to where its window's extreme lies."""
    windows = Sliding(x.shape, params)
    chosen = _chosen(windows, x, select_prim)
    batch, count, taps, channels = chosen.shape
    updates = jnp.where(chosen, source.reshape(batch, count, 1, channels), jnp.zeros((), source.dtype))
    rows = updates.transpose(1, 2, 0, 3).reshape(count * taps, batch * channels)
    image = windows.padded(x, 0)
    space = math.prod(image.shape[1:-1])
    total = add_rows(space, windows.positions(image).ravel(), rows).reshape(space, batch, channels)
    unpadding = [Axis(low=-axis.low, high=-axis.high) for axis in windows.axes]
    return padded(total.transpose(1, 0, 2).reshape(image.shape), unpadding).reshape(x.shape)


RULES: dict[str, Rule] = {
    "reduce_window_max": in_jax(partial(_pool, "max")),
    "reduce_window_min": in_jax(partial(_pool, "min")),
    "reduce_window_sum": in_jax(partial(_pool, "sum")),
    "select_and_gather_add": in_jax(_select_and_gather_add),
    "select_and_scatter_add": in_jax(_select_and_scatter_add),
}

NUMBERS: dict[str, Rule] = {"reduce_window": in_jax(_reduce_window)}
