"""Floats are moved by ops that XNNPACK has. Any other op cuts its partition in two, and what is alive across the cut
is held in a second arena."""

import math

import numpy as np

from coldchain.graph import blocks, constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement, used_once
from coldchain.targets.tflite.rewrites import at_run_time

MOST_JOINED = 5  # the operands of a concatenation
NARROWEST_ROW = 3  # XNNPACK copies row by row, which for shorter ones is slower than LiteRT's own loops


def _is_plain(node: Node, x: Value) -> bool:
    return x.dtype == "float32" and bool(x.size) and bool(node.output.size)


@at_run_time("GatherV2")
def regular_gather(node: Node) -> Value | None:
    """Every k-th row, or every row k times, as in resizing to the nearest neighbour."""
    x, indices, at = node.inputs
    places, axes = constants.integers(indices), constants.integers(at)
    if not _is_plain(node, x) or not places or not axes or indices.rank != 1 or node.attrs.get("batch_dims"):
        return None
    axis = axes[0] % x.rank
    size, count = x.shape[axis] or 0, len(places)
    if count < size and not size % count and places == list(range(places[0], size, size // count)):
        return _every(x, axis, places[0], size // count) if 0 <= places[0] < size // count else None
    copies = count // size
    if 1 < copies <= MOST_JOINED and places == [place // copies for place in range(size * copies)]:
        rows = _as_rows(x, axis, size)
        return rows and ops.reshape(ops.concat([rows] * copies, -1), ops.sizes(node.output))
    return None


@at_run_time("StridedSlice")
def regular_strides(node: Node) -> Value | None:
    x, *bounds = node.inputs
    begin, end, strides = map(constants.integers, bounds)
    if not _is_plain(node, x) or not begin or not end or not strides or len(begin) != x.rank or set(strides) == {1}:
        return None
    if any(node.attrs.get(name) for name in ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")):
        return None
    for axis, (start, stop, stride) in enumerate(zip(begin, end, strides, strict=True)):
        size, (from_start, to_end) = (
            x.shape[axis] or 0,
            (node.attrs.get(name, 0) >> axis & 1 for name in ("begin_mask", "end_mask")),
        )
        part = range(size)[None if from_start else start : None if to_end else stop : stride]
        if stride == 1:
            x = blocks.along(x, axis, part)
        elif stride > 1 and len(part) * stride == size and (picked := _every(x, axis, part.start, stride)):
            x = picked
        else:
            return None
    return x


@at_run_time("BroadcastTo")
def broadcast_by_multiplying(node: Node) -> Value | None:
    """By ones that have only the new axes, so long as they are few."""
    x = node.inputs[0]
    if not _is_plain(node, x) or constants.is_constant(x):
        return None
    x = ops.with_rank(x, node.output.rank)
    shape = [size or 1 if own == 1 else 1 for own, size in zip(x.shape, node.output.shape, strict=True)]
    return ops.mul(x, np.ones(shape)) if math.prod(shape) <= 1024 else None


@at_run_time("Pack")
def stack_by_joining(node: Node) -> Value | None:
    x = node.inputs[0]
    if not _is_plain(node, x) or len(node.inputs) > MOST_JOINED or not x.rank:
        return None
    sizes, axis = ops.sizes(x), node.attrs.get("axis", 0) % node.output.rank
    return ops.concat([ops.reshape(part, [*sizes[:axis], 1, *sizes[axis:]]) for part in node.inputs], axis)


@at_run_time("SplitV", "Unpack")
def split_by_slicing(node: Node) -> Replacement:
    x = node.inputs[0]
    axes = constants.integers(node.inputs[2]) if node.op == "SplitV" else [node.attrs.get("axis", 0)]
    if x.dtype != "float32" or not axes or not x.size or not all(part.size for part in node.outputs):
        return None
    axis, start, parts = axes[0] % x.rank, 0, []
    for part in node.outputs:
        size = (part.shape[axis] or 0) if node.op == "SplitV" else 1
        parts.append(ops.reshape(blocks.along(x, axis, range(start, start + size)), ops.sizes(part)))
        start += size
    return parts


@at_run_time(blocks.OP)
def read_cache_when_due(node: Node) -> Value | None:
    """LiteRT starts each op in the first partition that it can, so it would copy every layer's cache out at once.

    A gather whose index waits for the new rows runs just before them, and its result stays in the processor's cache.
    """
    update = blocks.update_of(node.output)
    if not update or not used_once(part := update.target):
        return None
    sliced = part.node.inputs[0] if part.op == "Reshape" else part
    if not (box := blocks.box_of(sliced)) or (cache := sliced.node.inputs[0]).op != "Placeholder":
        return None
    depth = max((axis + 1 for axis, taken in enumerate(box) if taken is not None), default=0)
    ones = part.rank - (cache.rank - depth)
    if not depth or sliced.shape[:depth] != (1,) * depth or part.shape != (*[1] * ones, *cache.shape[depth:]):
        return None
    if part.shape.count(None) > 1:
        return None
    zero = ops.mul(ops.reduce("Sum", ops.emit("Shape", [update.block], "int32", (part.rank,)), [0]), 0)
    index = ops.add(zero, np.reshape([taken.start if taken else 0 for taken in box[:depth]], [*[1] * ones, depth]))
    return ops.rebuilt(node, [ops.apply("GatherNd", cache, index), *node.inputs[1:]]).output


def _every(x: Value, axis: int, first: int, step: int) -> Value | None:
    sizes, count = ops.sizes(x), (x.shape[axis] or 0) // step
    if not (rows := _as_rows(x, axis, count)):
        return None
    width = (rows.shape[-1] or 0) // step
    picked = blocks.along(rows, rows.rank - 1, range(first * width, (first + 1) * width))
    return ops.reshape(picked, [*sizes[:axis], count, *sizes[axis + 1 :]])


def _as_rows(x: Value, axis: int, count: int) -> Value | None:
    if math.prod(size or 0 for size in x.shape[axis + 1 :]) < NARROWEST_ROW:
        return None
    return ops.reshape(x, [*ops.sizes(x)[:axis], count, -1])


REWRITES = [regular_gather, regular_strides, broadcast_by_multiplying, stack_by_joining, split_by_slicing]
