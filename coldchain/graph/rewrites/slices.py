"""Read a part of a tensor from where it came from, and put together only what has to be."""

from itertools import pairwise

from coldchain.graph import blocks, constants, ops, views
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import rewrite


@rewrite("GatherV2")
def gather_as_slice(node: Node) -> Value | None:
    """x[[2, 3, 4]] = x[2:5]"""
    x, indices, at = node.inputs
    places, axes = constants.integers(indices), constants.integers(at)
    if not places or not axes or node.attrs.get("batch_dims") or indices.rank != 1 or x.dtype == "string":
        return None
    part, axis = range(places[0], places[-1] + 1), axes[0] % x.rank
    is_run = len(part) == len(places) and places == list(part) and 0 <= part.start < part.stop <= (x.shape[axis] or 0)
    return blocks.along(x, axis, part) if is_run else None


@rewrite("Slice")
def slice_at_source(node: Node) -> Value | None:
    """A slice of a slice, of a broadcast, or of one part of a concatenation."""
    x = node.inputs[0]
    if x.op not in ("Slice", "BroadcastTo", "ConcatV2") or (box := blocks.box_of(node.output)) is None:
        return None
    if (outer := blocks.box_of(x)) is not None:
        both = [b if a is None else a if b is None else a[b.start : b.stop] for a, b in zip(outer, box, strict=True)]
        return blocks.sliced(x.node.inputs[0], both)
    if x.op == "BroadcastTo" and node.output.fixed_shape is not None and x.node.inputs[0].fixed_shape is not None:
        small = ops.with_rank(x.node.inputs[0], x.rank)
        box = [None if size == 1 else part for size, part in zip(small.shape, box, strict=True)]
        return ops.broadcast_to(blocks.sliced(small, box), node.output.fixed_shape)
    if x.op != "ConcatV2" or (axis := axis_of(x.node)) is None or not (wanted := box[axis]):
        return None
    start = 0
    for part in x.node.inputs[:-1]:
        if (size := part.shape[axis]) is None:
            break
        if start <= wanted.start and wanted.stop <= start + size:
            box[axis] = range(wanted.start - start, wanted.stop - start)
            return blocks.sliced(part, box)
        start += size
    return None


@rewrite("Slice")
def size_at_source(node: Node) -> Value | None:
    """No transpose is made only to be measured."""
    sizes, begin, count = node.inputs
    if sizes.op != "Shape" or (x := sizes.node.inputs[0]).op != "Transpose" or constants.integers(count) != [1]:
        return None
    order, axes = constants.integers(x.node.inputs[1]), constants.integers(begin)
    if not order or not axes:
        return None
    return ops.slice_(ops.rebuilt(sizes.node, x.node.inputs[:1]).output, [order[axes[0]]], [1])


@rewrite("Slice")
def slice_before_moving(node: Node) -> Value | None:
    """Queries, keys and values that one layer gives are taken from its channels, and then transposed one by one."""
    x, box = node.inputs[0], blocks.box_of(node.output)
    view = views.of(x) if box and x.rank > views.USUAL_RANK else None
    if not box or not view or len(cuts := [(axis, part) for axis, part in enumerate(box) if part is not None]) != 1:
        return None
    (axis, part), source = cuts[0], view.source
    if len(part) != 1 or len(view.axes[axis]) != 1 or len(view.dynamic) > 1 or 0 in x.shape:
        return None
    ((count, stride),) = view.axes[axis]
    if source.shape[-1:] != (count * stride,):
        return None
    taken = blocks.along(source, source.rank - 1, range(part.start * stride, part.stop * stride))
    axes = [
        [views.Piece(size, step // count if step > stride else step) for size, step in pieces] if at != axis else []
        for at, pieces in enumerate(view.axes)
    ]
    return views.View(taken, axes, view.dynamic).built()


@rewrite("ConcatV2")
def rejoin_slices(node: Node) -> Value | None:
    """concat(x[a:b], x[b:c]) = x[a:c]"""
    axis = axis_of(node)
    return None if axis is None else rejoined(node.inputs[:-1], axis)


def rejoined(parts: list[Value], axis: int) -> Value | None:
    parts = [_unsqueezed(part) for part in parts]
    if any(part.op != "Slice" or part.node.inputs[0] is not parts[0].node.inputs[0] for part in parts):
        return None
    boxes = [box for part in parts if (box := blocks.box_of(part)) and box[axis]]
    spans = [box.pop(axis) or range(0) for box in boxes]
    if len(boxes) < len(parts) or any(box != boxes[0] for box in boxes):
        return None
    if any(earlier.stop != later.start for earlier, later in pairwise(spans)):
        return None
    whole = range(spans[0].start, spans[-1].stop)
    return blocks.sliced(parts[0].node.inputs[0], [*boxes[0][:axis], whole, *boxes[0][axis:]])


def axis_of(concat: Node) -> int | None:
    axes = constants.integers(concat.inputs[-1])
    return axes[0] % concat.output.rank if axes else None


def _unsqueezed(x: Value) -> Value:
    source = x
    while source.op == "Reshape":
        source = source.node.inputs[0]
    return source if source.inferred_shape == x.shape and x.shape.count(None) <= 1 else x
