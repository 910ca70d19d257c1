"""Picking and placing elements. wasm's GatherNd copies whole rows, and is right for every type; its GatherV2,
Reverse and StridedSlice go element by element, and the last two take every type for float32."""

import math

from coldchain.graph import blocks, constants, ops
from coldchain.graph.bounds import LARGEST_FLOAT
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement, rewrite
from coldchain.graph.table import VIEWS
from coldchain.targets.tfjs.rewrites.guards import guard, raw

MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
NARROWEST_ROW = 8
CLAMPS = ("Minimum", "Maximum", "SelectV2", "FloorMod", "Const", "Range")


def part_of(x: Value, axis: int, start: int, size: int) -> Value:
    """A slice along one axis."""
    begin, sizes = [0] * x.rank, [-1] * x.rank
    begin[axis], sizes[axis] = start, size
    return ops.slice_(x, begin, sizes)


def take(x: Value, indices: Value, axis: int) -> Value:
    """GatherV2, for indices that are in range."""
    front = ops.transpose(x, [axis, *range(axis), *range(axis + 1, x.rank)])
    picked = ops.apply("GatherNd", front, ops.apply("ExpandDims", indices, ops.scalar(indices.rank)))
    picks = indices.rank
    return ops.transpose(picked, [*range(picks, picks + axis), *range(picks), *range(picks + axis, picked.rank)])


@guard("GatherV2", "Gather")
def gather_rows(node: Node) -> Value | None:
    x, indices = node.inputs[:2]
    axes = constants.integers(node.inputs[2]) if node.op == "GatherV2" else [0]
    if axes is None or x.dtype == "string":
        return None
    axis, batch_dims = axes[0] % x.rank, node.attrs.get("batch_dims", 0)
    if not _is_clamped(indices):
        # GatherV2 rejects a bad index, where wasm's GatherNd would read other memory.
        bounds = [ops.const(0, "int32"), ops.scalar(ops.sizes(x)[axis]), ops.const(1, "int32")]
        indices = raw(ops.gather(ops.emit("Range", bounds, "int32", (x.shape[axis],)), indices))
    return _take_by_batch(x, indices, axis, batch_dims % indices.rank if batch_dims < 0 else batch_dims)


def _take_by_batch(x: Value, indices: Value, axis: int, batch_dims: int) -> Value:
    """With the batches laid end to end, index i of batch b is row b n + i."""
    if not batch_dims:
        return take(x, indices, axis)
    between = range(batch_dims, axis)
    x = ops.transpose(x, [*range(batch_dims), axis, *between, *range(axis + 1, x.rank)])
    sizes = ops.sizes(x)
    starts = ops.mul(ops.count(0, ops.product(sizes[:batch_dims])), sizes[batch_dims])
    starts = ops.reshape(starts, [*sizes[:batch_dims], *[1] * (indices.rank - batch_dims)])
    picked = take(ops.reshape(x, [-1, *sizes[batch_dims + 1 :]]), ops.add(indices, starts), 0)
    moved = range(indices.rank, indices.rank + len(between))
    return ops.transpose(
        picked, [*range(batch_dims), *moved, *range(batch_dims, indices.rank), *range(moved.stop, picked.rank)]
    )


@rewrite(blocks.OP)
def update_by_gathering(node: Node) -> Value | None:
    """Each row is copied from the old rows or the block's. No shape depends on the place, as WebGL needs."""
    if not (update := blocks.update_of(node.output)):
        return None
    x, block = update.target, update.block
    outer = 1 + max(axis for axis, span in enumerate(update.spans) if span)
    width = math.prod(size or 0 for size in x.shape[outer:])
    if width < NARROWEST_ROW:
        return update.by_selecting()
    sizes, own = ops.sizes(x)[:outer], ops.sizes(block)[:outer]
    inner, places = x.rank - outer, update.places()
    new = ops.scalar(ops.product(sizes))
    for axis, size in enumerate(sizes):
        along = places[axis][0] if axis in places else ops.reshape(ops.count(0, size), [-1, *[1] * (x.rank - 1 - axis)])
        new = ops.add(new, ops.mul(_without(along, inner), ops.product(own[axis + 1 :])))
    inside = blocks.all_of(_without(check, inner) for _, check in places.values())
    rows = ops.select(inside, new, ops.reshape(ops.count(0, ops.product(sizes)), sizes))
    both = ops.concat([ops.reshape(x, [-1, width]), ops.reshape(block, [-1, width])], 0)
    return ops.reshape(take(both, ops.reshape(rows, [-1]), 0), ops.sizes(x))


def _without(column: Value, last_axes: int) -> Value:
    return ops.reshape(column, [-1, *[1] * (column.rank - 1 - last_axes)])


@rewrite("ReverseV2")
def reverse(node: Node) -> Value | None:
    x, axes = node.inputs[0], constants.integers(node.inputs[1])
    if axes is None:
        return None
    for axis in (axis % x.rank for axis in axes):
        size = ops.sizes(x)[axis]
        x = take(x, ops.count(size - 1 if isinstance(size, int) else ops.sub(size, 1), -1, -1), axis)
    return x


@guard("StridedSlice")
def strided_slice(node: Node) -> Value | None:
    """Each strided axis is gathered at what its slice picks from 0, 1, 2, ... Above rank 4, every sliced axis is."""
    x, begin, end, _ = node.inputs
    strides = constants.integers(node.inputs[3])
    if strides is None or (set(strides) <= {1} and x.rank <= 4):
        return None
    masks = {name: node.attrs.get(name, 0) for name in MASKS}
    skipped = x.rank - len(strides) + masks["new_axis_mask"].bit_count()
    axis = -1
    for at, stride in enumerate(strides):
        flags = {name: mask >> at & 1 for name, mask in masks.items()}
        axis += skipped + 1 if flags["ellipsis_mask"] else 1 - flags["new_axis_mask"]
        gathered = stride != 1 or (x.rank > 4 and not (flags["begin_mask"] and flags["end_mask"]))
        if gathered and not (flags["ellipsis_mask"] or flags["new_axis_mask"] or flags["shrink_axis_mask"]):
            start, stop = (ops.slice_(bound, [at], [1]) for bound in (begin, end))
            x = take(x, _positions(ops.sizes(x)[axis], start, stop, stride, flags), axis)
            masks["begin_mask"] |= 1 << at
            masks["end_mask"] |= 1 << at
    return raw(rebuilt(node, [x, begin, end, ops.vector([1] * len(strides))], **masks).output)


@guard("TopKV2", dtype="float32")
def top_k_of_finite_keys(node: Node) -> Replacement:
    """The cpu backend compares by subtracting, so it picks among equal infinities at random. A full sort is right."""
    x, k = node.inputs
    if x.shape[-1] is not None and x.shape[-1] == constants.scalar(k):
        return None
    keys = ops.elementwise("Maximum", ops.elementwise("Minimum", ops.mul(x, 0.5), LARGEST_FLOAT), -LARGEST_FLOAT)
    indices = raw(rebuilt(node, [keys, k]).outputs[1])
    return [_take_by_batch(x, indices, x.rank - 1, x.rank - 1), indices]


@guard("PadV2", dtype="int32")
def pad_with_large_integer(node: Node) -> Value | None:
    """pad(x, c) = pad(x - c, 0) + c. wasm passes c as a float32."""
    x, paddings, fill = node.inputs
    if (number := constants.scalar(fill)) is not None and abs(number) <= 2**24:
        return None
    return ops.add(rebuilt(node, [ops.sub(x, fill), paddings], op="Pad").output, fill)


@rewrite("ScatterNd", "TensorScatterUpdate", "MirrorPad")
def booleans_as_integers(node: Node) -> Value | None:
    if node.output.dtype != "bool":
        return None
    operands = [ops.cast(value, "int32") if value.dtype == "bool" else value for value in node.inputs]
    return ops.cast(ops.emit(node.op, operands, "int32", node.output.inferred_shape, **node.attrs), "bool")


@guard("TensorScatterUpdate")
def update_a_copy(node: Node) -> Value:
    """The cpu backend writes into its operand."""
    x, indices, updates = node.inputs
    return raw(rebuilt(node, [ops.mul(x, ops.elementwise("OnesLike", x)), indices, updates]).output)


@rewrite("UnsortedSegmentSum")
def segment_sum(node: Node) -> Value:
    """Rows with a negative id go to an extra first segment, which is cut off."""
    x, ids, segments = node.inputs
    row = ops.sizes(x)[ids.rank :]
    places = ops.reshape(ops.add(ops.elementwise("Maximum", ids, -1), 1), [-1, 1])
    operands = [places, ops.reshape(x, [-1, *row]), ops.vector([ops.add(segments, 1), *row])]
    sums = ops.emit("ScatterNd", operands, x.dtype, (None, *x.shape[ids.rank :]))
    return rebuilt(node, [sums, ops.vector([1, *[0] * len(row)]), ops.vector([-1] * sums.rank)], op="Slice").output


@rewrite("Cumsum", "Cumprod")
def count_axis_from_the_front(node: Node) -> Value | None:
    """wasm does not know negative axes here."""
    x, axis = node.inputs[0], constants.scalar(node.inputs[1])
    return rebuilt(node, [x, ops.const(axis % x.rank, "int32")]).output if axis is not None and axis < 0 else None


@rewrite("Slice", "Pad", "PadV2", "Tile", "Transpose")
def leave_scalars(node: Node) -> Value | None:
    return None if node.output.rank else node.inputs[0]


def _is_clamped(indices: Value) -> bool:
    while indices.op in VIEWS:
        indices = indices.node.inputs[0]
    return indices.op in CLAMPS or constants.is_constant(indices)


def _positions(size: ops.Size, begin: Value, end: Value, stride: int, flags: dict[str, int]) -> Value:
    start, stop = _folded(begin), _folded(end)
    if isinstance(size, int) and start and stop:
        picked = slice(None if flags["begin_mask"] else start[0], None if flags["end_mask"] else stop[0], stride)
        return ops.count(*picked.indices(size))
    operands = [ops.cast(ops.count(0, size), "float32"), begin, end, ops.vector([stride])]
    return ops.cast(raw(ops.emit("StridedSlice", operands, "float32", (None,), **flags)), "int32")


def _folded(bound: Value) -> list[int] | None:
    return list(map(int, constants.evaluate(bound))) if constants.is_constant(bound) else None


REWRITES = [
    *(
        update_by_gathering,
        gather_rows,
        reverse,
        strided_slice,
        top_k_of_finite_keys,
        pad_with_large_integer,
        booleans_as_integers,
        update_a_copy,
    ),
    *(segment_sum, count_axis_from_the_front, leave_scalars),
]
