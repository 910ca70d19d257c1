"""Ops that move numbers about, where LiteRT has no kernel or a narrower one."""

from functools import reduce

import numpy as np

from coldchain.graph import blocks, constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.rewrites import at_run_time


def update_row(x: Value, index: Value, row: Value) -> Value:
    """x with x[index] = row. `index` is a vector, and runtimes do this in place."""
    depth = index.size or 0
    start = ops.concat([ops.cast(index, "int32"), *([ops.vector([0] * row.rank)] if row.rank else [])], 0)
    block = ops.reshape(row, [*[1] * depth, *ops.sizes(row)])
    return ops.emit("tfl.DYNAMIC_UPDATE_SLICE", [x, block, start], x.dtype, x.shape)


@at_run_time(blocks.OP)
def update_block(node: Node) -> Value | None:
    x, begin, _, _, block = node.inputs
    return rebuilt(node, [x, block, begin], op="tfl.DYNAMIC_UPDATE_SLICE").output if blocks.is_update(node) else None


@at_run_time("TensorScatterUpdate", "TensorScatterMax", "TensorScatterMin")
def scatter_by_segments(node: Node) -> Value | None:
    """Each row of x that the indices can reach is a segment. Of several updates to one row, the last stays."""
    x, indices, updates = node.inputs
    depth = indices.shape[-1]
    if not depth:
        return None
    sizes = ops.sizes(x)
    if node.op == "TensorScatterUpdate" and indices.size == depth:
        return update_row(x, ops.reshape(indices, [depth]), ops.reshape(updates, sizes[depth:]))
    count, width = ops.product(sizes[:depth]), ops.product(sizes[depth:])
    steps = ops.vector([ops.product(sizes[axis + 1 : depth]) for axis in range(depth)])
    ids = ops.reduce("Sum", ops.mul(ops.reshape(ops.cast(indices, "int32"), [-1, depth]), steps), [1])
    old, new = ops.reshape(x, [count, width]), ops.reshape(updates, [*ops.sizes(ids), width])

    def by_segment(op: str, data: Value) -> Value:
        return ops.emit(op, [data, ids, ops.scalar(count)], data.dtype, (old.shape[0], *data.shape[1:]))

    if node.op == "TensorScatterUpdate":
        # The rows to choose from are the old ones, then the updates: the highest number wins.
        last = by_segment("UnsortedSegmentMax", ops.add(ops.count(0, ops.sizes(ids)[0]), count))
        rows = ops.gather(ops.concat([old, new], 0), ops.elementwise("Maximum", last, ops.count(0, count)))
    else:
        kind = node.op.removeprefix("TensorScatter")
        best = by_segment(f"UnsortedSegment{kind}", new)
        limits = np.finfo(x.dtype) if "float" in x.dtype else np.iinfo(x.dtype)
        untouched = ops.elementwise("Equal", best, np.asarray(limits.min if kind == "Max" else limits.max))
        rows = ops.select(untouched, old, ops.elementwise(f"{kind}imum", best, old))
    return ops.reshape(rows, sizes)


@at_run_time("ReverseV2")
def reverse_one_axis_at_a_time(node: Node) -> Value | None:
    x, axes = node.inputs[0], constants.integers(node.inputs[1])
    if axes is None or (len(axes) == 1 and node.inputs[1].dtype == "int32"):
        return None
    return reduce(lambda y, axis: rebuilt(node, [y, ops.vector([axis])]).output, axes, x)


@at_run_time("Split", "Unpack")
def split_any_type(node: Node) -> Replacement:
    """These two kernels take few types."""
    x, count = node.inputs[-1], len(node.outputs)
    if x.dtype in ("float32", "int32"):
        return None
    if node.op == "Unpack":
        return [ops.gather(x, ops.scalar(index), node.attrs.get("axis", 0) % x.rank) for index in range(count)]
    axes = constants.integers(node.inputs[0])
    length = node.output.shape[axes[0]] if axes else None
    return (
        None
        if length is None
        else rebuilt(node, [x, ops.vector([length] * count), node.inputs[0]], op="SplitV").outputs
    )


@at_run_time("Slice", "BroadcastTo", "Fill", "Reshape")
def known_sizes(node: Node) -> Replacement:
    """A size that is read at run time takes the op off XNNPACK, and all that follows it off the memory plan."""
    position = 0 if node.op == "Fill" else len(node.inputs) - 1
    shape = node.output.shape
    inferable = node.op == "Reshape" and shape.count(None) == 1 and 0 not in shape
    if constants.is_constant(node.inputs[position]) or (None in shape and not inferable):
        return None
    inputs = list(node.inputs)
    inputs[position] = ops.const([-1 if size is None else size for size in shape], inputs[position].dtype)
    return rebuilt(node, inputs).outputs


# Where each op has operands that its kernel reads as int32 only.
INT32_OPERANDS = {
    **dict.fromkeys(("All", "Any", "Max", "Min", "Mean", "Prod", "Sum", "Cumsum", "Reshape", "Transpose"), (1,)),
    **dict.fromkeys(("UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentProd", "UnsortedSegmentSum"), (1, 2)),
    **dict.fromkeys(("SpaceToBatchND", "BatchToSpaceND"), (1, 2)),
    "ScatterNd": (0, 2),
    "StridedSlice": (1, 2, 3),
}


@at_run_time(*INT32_OPERANDS)
def narrow_indices(node: Node) -> Replacement:
    inputs = [ops.cast(x, "int32") if at in INT32_OPERANDS[node.op] else x for at, x in enumerate(node.inputs)]
    return None if inputs == node.inputs else rebuilt(node, inputs).outputs


REWRITES = [
    update_block,
    scatter_by_segments,
    reverse_one_axis_at_a_time,
    split_any_type,
    known_sizes,
    narrow_indices,
]
