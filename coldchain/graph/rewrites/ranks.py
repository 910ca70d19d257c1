"""Bring ops under a runtime's limit on rank, by treating neighbouring axes as one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import groupby

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import Size, rebuilt, with_rank
from coldchain.graph.rewriting import Replacement, Rewrite
from coldchain.graph.table import ELEMENTWISE, REDUCTIONS

Lowerer = Callable[[Node, int], Replacement]


def limit_ranks(limits: Mapping[str, int]) -> list[Rewrite]:
    """Rewrites for the ops named, each with its highest rank (4 or more). Only Reshapes stay above it."""

    def lower_rank(node: Node) -> Replacement:
        highest = max(value.rank for value in (*node.inputs, *node.outputs))
        return LOWERERS[node.op](node, limits[node.op]) if highest > limits[node.op] else None

    return [Rewrite(tuple(op for op in limits if op in LOWERERS), lower_rank)]


def _runs(keys: Sequence[Hashable]) -> list[list[int]]:
    return [list(axes) for _, axes in groupby(range(len(keys)), key=keys.__getitem__)]


def _merged(x: Value, groups: Sequence[Sequence[int]]) -> Value:
    sizes = ops.sizes(x)
    return ops.reshape(x, [ops.product([sizes[axis] for axis in group]) for group in groups])


def _along(x: Value, axis: int, apply: Callable[[Value], Value]) -> Value:
    """Apply an op to the middle axis of x seen as [before, axis, after]."""
    sizes = ops.sizes(x)
    result = apply(_merged(x, [range(axis), [axis], range(axis + 1, x.rank)]))
    return ops.reshape(result, [*sizes[:axis], ops.sizes(result)[1], *sizes[axis + 1 :]])


def _broadcast(x: Value, sizes: Sequence[Size]) -> Value:
    x = with_rank(x, len(sizes))
    for axis, size in enumerate(sizes):
        if x.shape[axis] == 1 and size != 1:
            x = _along(x, axis, lambda y, size=size: ops.broadcast_to(y, [ops.sizes(y)[0], size, ops.sizes(y)[2]]))  # type: ignore[misc]
    return x


def _elementwise(node: Node, limit: int) -> Value:
    shape = node.output.shape
    operands = [with_rank(x, len(shape)) for x in node.inputs]
    sizes = [next((ops.sizes(x)[axis] for x in operands if x.shape[axis] != 1), 1) for axis in range(len(shape))]
    axes = [axis for axis, size in enumerate(shape) if size != 1]

    def grouped() -> list[list[int]]:
        runs = _runs([tuple(x.shape[axis] == 1 for x in operands) for axis in axes])
        return [[axes[at] for at in run] for run in runs]

    while len(groups := grouped()) > limit:  # fill in the outermost axes until they can be merged
        outer = {*groups[0], *groups[1]}
        operands = [
            x
            if x.size == 1
            else _broadcast(x, [sizes[axis] if axis in outer else own for axis, own in enumerate(ops.sizes(x))])
            for x in operands
        ]
    return ops.reshape(rebuilt(node, [_merged(x, [] if x.size == 1 else groups) for x in operands]).output, sizes)


def _transpose(node: Node, limit: int) -> Value | None:
    x, order = node.inputs[0], constants.integers(node.inputs[1])
    if order is None:
        return None
    sizes = ops.sizes(x)
    now = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    wanted = [axis for axis in order if axis in now]
    while now != wanted:
        # Axes that are neighbours both now and in the result move as one block.
        runs = _runs([wanted.index(axis) - at for at, axis in enumerate(now)])
        blocks = [[now[at] for at in run] for run in runs]
        step = sorted(range(len(blocks)), key=lambda block: wanted.index(blocks[block][0]))
        if len(blocks) > limit:  # put one block in its place: [placed, skipped, block, rest] -> [placed, block, ...]
            placed = next(at for at, block in enumerate(step) if at != block)
            parts = blocks[:placed], blocks[placed : step[placed]], [blocks[step[placed]]], blocks[step[placed] + 1 :]
            blocks, step = [[axis for block in part for axis in block] for part in parts], [0, 2, 1, 3]
        x = ops.transpose(ops.reshape(x, [ops.product([sizes[axis] for axis in block]) for block in blocks]), step)
        now = [axis for block in step for axis in blocks[block]]
    return ops.reshape(x, [sizes[axis] for axis in order])


def _reduction(node: Node, limit: int) -> Value | None:
    x, listed = node.inputs[0], constants.integers(node.inputs[1])
    if listed is None:
        return None
    sizes, axes = ops.sizes(x), {axis % x.rank for axis in listed}
    runs = _runs([axis in axes for axis in range(x.rank)])
    x, reduced = _merged(x, runs), [at for at, run in enumerate(runs) if run[0] in axes]
    if len(runs) <= limit:
        x = ops.reduce(node.op, x, reduced)
    for at in reduced if len(runs) > limit else ():
        x = _along(x, at, lambda y: ops.reduce(node.op, y, [1], keep_dims=True))
    keep_dims = node.attrs.get("keep_dims", False)
    return ops.reshape(
        x, [1 if axis in axes else size for axis, size in enumerate(sizes) if keep_dims or axis not in axes]
    )


def _broadcast_to(node: Node, limit: int) -> Value:
    return _broadcast(node.inputs[0], ops.items(node.inputs[1], node.output.shape))


def _slice(node: Node, limit: int) -> Value:
    x, begin, size = node.inputs
    starts, lengths = ops.items(begin, [None] * x.rank), ops.items(size, node.output.shape)
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if x.shape[axis] is None or x.shape[axis] != node.output.shape[axis]:
            x = _along(x, axis, lambda y, start=start, length=length: ops.slice_(y, [0, start, 0], [-1, length, -1]))  # type: ignore[misc]
    return x


def _strided_slice(node: Node, limit: int) -> Value | None:
    x, begin, end, strides = node.inputs
    if any(value for name, value in node.attrs.items() if name.endswith("_mask")) or begin.shape != (x.rank,):
        return None
    for axis, bounds in enumerate(
        zip(*(ops.items(vector, [None] * x.rank) for vector in (begin, end, strides)), strict=True)
    ):

        def cut(y: Value, axis: int = axis, bounds: tuple[Size, ...] = bounds) -> Value:
            (before, _, after), (start, stop, stride) = ops.sizes(y), bounds
            vectors = map(ops.vector, ([0, start, 0], [before, stop, after], [1, stride, 1]))
            return rebuilt(node, [y, *vectors], (y.shape[0], node.output.shape[axis], y.shape[2])).output

        if bounds != (0, x.shape[axis], 1):
            x = _along(x, axis, cut)
    return x


def _pad(node: Node, limit: int) -> Value | None:
    x, widths = node.inputs[0], constants.literal(node.inputs[1])
    if widths is None:
        return None
    for axis in np.flatnonzero(widths.any(axis=1)).tolist():

        def padded(y: Value, axis: int = axis) -> Value:
            middle = ops.const([[0, 0], widths[axis], [0, 0]], "int32")
            return rebuilt(
                node, [y, middle, *node.inputs[2:]], (y.shape[0], node.output.shape[axis], y.shape[2])
            ).output

        x = _along(x, axis, padded)
    return x


def _same_shape_along_axes(node: Node, limit: int) -> Value | None:
    x, axes = node.inputs[0], constants.integers(node.inputs[1])
    middle = ops.const([1] if node.op == "ReverseV2" else 1, "int32")
    for axis in axes or ():
        x = _along(x, axis % x.rank, lambda y: rebuilt(node, [y, middle], y.shape).output)
    return None if axes is None else x


def _concat(node: Node, limit: int) -> Value | None:
    *parts, at = node.inputs
    if (axes := constants.integers(at)) is None:
        return None
    axis = axes[0] % parts[0].rank
    groups = [range(axis), [axis], range(axis + 1, parts[0].rank)]
    return _along(parts[0], axis, lambda first: ops.concat([first, *(_merged(x, groups) for x in parts[1:])], 1))


def _gather(node: Node, limit: int) -> Value | None:
    x, indices, at = node.inputs
    if (axes := constants.integers(at)) is None or node.attrs.get("batch_dims"):
        return None
    axis, sizes = axes[0] % x.rank, ops.sizes(x)
    taken = _along(x, axis, lambda y: ops.gather(y, _merged(indices, [range(indices.rank)]), 1))
    return ops.reshape(taken, [*sizes[:axis], *ops.sizes(indices), *sizes[axis + 1 :]])


def _arg_extreme(node: Node, limit: int) -> Value | None:
    x, axes = node.inputs[0], constants.integers(node.inputs[1])
    if axes is None:
        return None
    axis, sizes = axes[0] % x.rank, ops.sizes(x)
    x = _merged(x, [range(axis), [axis], range(axis + 1, x.rank)])
    found = rebuilt(node, [x, ops.const(1, "int32")], (x.shape[0], x.shape[2])).output
    return ops.reshape(found, [*sizes[:axis], *sizes[axis + 1 :]])


def _along_last_axis(node: Node, limit: int) -> Replacement:
    x = node.inputs[0]
    rows = _merged(x, [range(x.rank - 1), [x.rank - 1]])
    results = [(result.dtype, (rows.shape[0], result.shape[-1])) for result in node.outputs]
    flat = Node(node.op, [rows, *node.inputs[1:]], results, dict(node.attrs), node.name)
    return [ops.reshape(result, [*ops.sizes(x)[:-1], ops.sizes(result)[1]]) for result in flat.outputs]


def _batch_matmul(node: Node, limit: int) -> Value:
    rank = node.output.rank
    a, b = (with_rank(x, rank) for x in node.inputs)
    batch = [ops.sizes(b if a.shape[axis] == 1 else a)[axis] for axis in range(rank - 2)]
    a, b = (
        _merged(_broadcast(x, [*batch, *ops.sizes(x)[-2:]]), [range(rank - 2), [rank - 2], [rank - 1]]) for x in (a, b)
    )
    product = ops.matmul(a, b, node.attrs.get("adj_x", False), node.attrs.get("adj_y", False))
    return ops.reshape(product, [*batch, *ops.sizes(product)[1:]])


LOWERERS: dict[str, Lowerer] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    **dict.fromkeys(("ReverseV2", "Cumsum", "Cumprod"), _same_shape_along_axes),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopKV2"), _along_last_axis),
    "BatchMatMulV2": _batch_matmul,
    "BroadcastTo": _broadcast_to,
    "ConcatV2": _concat,
    "GatherV2": _gather,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "Transpose": _transpose,
}
