"""Move data less: merge reshapes, cancel transposes and leave broadcasting to the ops that can do it."""

import numpy as np

from coldchain.graph import constants, ops, shapes
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt, with_rank
from coldchain.graph.rewriting import rewrite, used_once
from coldchain.graph.table import BROADCASTING, ELEMENTWISE, REDUCTIONS


@rewrite("Squeeze", "ExpandDims")
def as_reshape(node: Node) -> Value | None:
    shape = node.output.shape
    if shape.count(None) > 1 or 0 in shape:
        return None
    return ops.reshape(node.inputs[0], [-1 if size is None else size for size in shape])


@rewrite("Reshape")
def merge_reshapes(node: Node) -> Value | None:
    """reshape(reshape(x, a), b) = reshape(x, b), and reshape(x, shape(x)) = x"""
    x, shape = node.inputs[0], node.output.shape
    if x.op == "Reshape":
        return rebuilt(node, [x.node.inputs[0], node.inputs[1]], shape).output
    if shape.count(None) <= 1 and 0 not in shape and (x.inferred_shape == shape or node.inputs[1].op != "Const"):
        return ops.reshape(x, [-1 if size is None else size for size in shape])
    return None


@rewrite("Transpose")
def merge_transposes(node: Node) -> Value | None:
    """x.transpose(p).transpose(q) = x.transpose(p[q]), and moving only axes of size 1 is a reshape."""
    x, order = node.inputs[0], constants.integers(node.inputs[1])
    if order is None:
        return None
    if inner := _order_of(x):
        return ops.transpose(x.node.inputs[0], [inner[axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    return ops.reshape(x, [ops.sizes(x)[axis] for axis in order]) if moved == sorted(moved) else None


@rewrite(*ELEMENTWISE)
def sink_transposes(node: Node) -> Value | None:
    """f(x.T, y.T, c) = f(x, y, c.T).T, which carries the transposes of a channels-first model to where they cancel."""
    varying = [operand for operand in node.inputs if not constants.is_constant(operand)]
    order = next(filter(None, map(_order_of, varying)), None)
    if not order or len(order) != node.output.rank or not any(_is_movable(x, node, order) for x in varying):
        return None
    if not all(_order_of(x) == order or _is_slender(x) for x in varying):
        return None
    back = np.argsort(order).tolist()
    operands = [x if x.size == 1 and x.rank < len(order) else _transposed(x, back) for x in node.inputs]
    return ops.transpose(rebuilt(node, operands).output, order)


@rewrite("Pad", "PadV2", "ConcatV2", *REDUCTIONS)
def sink_transposes_along_axes(node: Node) -> Value | None:
    """f(x.transpose(p), axis) = f(x, p[axis]).transpose(p)"""
    tensors = node.inputs[:-1] if node.op == "ConcatV2" else node.inputs[:1]
    order, argument = _order_of(tensors[0]), constants.literal(node.inputs[len(tensors)])
    if not order or argument is None or any(_order_of(x) != order for x in tensors) or not used_once(tensors[0]):
        return None
    back, sources = np.argsort(order).tolist(), [x.node.inputs[0] for x in tensors]
    if node.op == "ConcatV2":
        return ops.transpose(ops.concat(sources, order[int(argument)]), order)
    if node.op in ("Pad", "PadV2"):
        operands = [*sources, ops.const(argument[back]), *node.inputs[2:]]
        return ops.transpose(rebuilt(node, operands, tuple(node.output.shape[axis] for axis in back)).output, order)
    axes, keep_dims = sorted(order[axis] for axis in argument.flat), node.attrs.get("keep_dims", False)
    left = [axis for axis in order if keep_dims or axis not in axes]
    return ops.transpose(ops.reduce(node.op, sources[0], axes, keep_dims), [sorted(left).index(axis) for axis in left])


@rewrite(*BROADCASTING)
def drop_broadcast(node: Node) -> Value | None:
    """f(broadcast(x), y) = f(x, y), where y has the sizes that x lacks."""
    for position, operand in enumerate(node.inputs):
        if (small := _before_broadcast(operand)) is not None:
            operands = [*node.inputs[:position], small, *node.inputs[position + 1 :]]
            if shapes.broadcast(*operands) == node.output.shape:
                return rebuilt(node, operands).output
    return None


@rewrite(*ELEMENTWISE)
def sink_broadcast(node: Node) -> Value | None:
    """f(broadcast(x), y) = broadcast(f(x, y)), where the broadcast has the result's whole shape."""
    whole = [x for x in node.inputs if x.op == "BroadcastTo" and x.shape == node.output.shape]
    if not whole:
        return None
    small = rebuilt(node, [x.node.inputs[0] if x.op == "BroadcastTo" else x for x in node.inputs]).output
    return ops.emit("BroadcastTo", [small, whole[0].node.inputs[1]], small.dtype, node.output.shape)


@rewrite("BroadcastTo")
def merge_broadcasts(node: Node) -> Value | None:
    """broadcast(broadcast(x, a), b) = broadcast(x, b), also with new axes of size 1 in between."""
    x = node.inputs[0]
    if x.op == "BroadcastTo":
        return rebuilt(node, [x.node.inputs[0], node.inputs[1]], node.output.shape).output
    if x.size is not None and x.size == node.output.size:
        return ops.reshape(x, ops.sizes(node.output))
    return None


@rewrite("Reshape")
def reshape_before_broadcast(node: Node) -> Value | None:
    """Axes of size 1 can be added or removed before a broadcast as well as after it."""
    wide = node.inputs[0]
    if wide.op != "BroadcastTo" or wide.shape.count(None) > 1:
        return None
    if [size for size in wide.shape if size != 1] != [size for size in node.output.shape if size != 1]:
        return None
    small = with_rank(wide.node.inputs[0], wide.rank)
    kept = [axis for axis, size in enumerate(wide.shape) if size != 1]
    whole = [ops.items(wide.node.inputs[1], wide.shape)[axis] for axis in kept]
    narrow, broad = iter([ops.sizes(small)[axis] for axis in kept]), iter(whole)
    small = ops.reshape(small, [1 if size == 1 else next(narrow) for size in node.output.shape])
    return ops.broadcast_to(small, [1 if size == 1 else next(broad) for size in node.output.shape])


@rewrite("MatMul", "BatchMatMulV2")
def absorb_transposes(node: Node) -> Value | None:
    """A matrix product can read either operand transposed. Constant operands are simply stored as needed."""
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    operands, flipped = list(node.inputs), [node.attrs.get(flag, False) for flag in flags]
    for side, x in enumerate(node.inputs):
        swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        if constants.is_constant(x) and flipped[side]:
            operands[side], flipped[side] = ops.transpose(x, swap), False
        elif _order_of(x) == swap and not constants.is_constant(x) and x.dtype == "float32":
            operands[side], flipped[side] = x.node.inputs[0], not flipped[side]
    return None if operands == node.inputs else ops.matmul(operands[0], operands[1], *flipped)


def _order_of(x: Value) -> list[int] | None:
    return constants.integers(x.node.inputs[1]) if x.op == "Transpose" else None


def _is_movable(x: Value, user: Node, order: list[int]) -> bool:
    """Moving it neither adds a transpose nor makes one larger."""
    alone = used_once(x) or user.inputs.count(x) > 1 or user.op in ("Sigmoid", "Square")
    return _order_of(x) == order and alone and x.shape == user.output.shape


def _is_slender(x: Value) -> bool:
    """Such as a per-channel scale, for which any transpose is a reshape or very small."""
    return sum(size != 1 for size in x.shape[1:]) <= 1 and x.shape.count(1) >= 2


def _transposed(x: Value, order: list[int]) -> Value:
    if (inner := _order_of(x)) and len(inner) == len(order):
        return ops.transpose(x.node.inputs[0], [inner[axis] for axis in order])
    return ops.transpose(with_rank(x, len(order)), order)


def _before_broadcast(x: Value) -> Value | None:
    if x.op == "BroadcastTo":
        return x.node.inputs[0]
    if x.op == "Fill":
        return x.node.inputs[1]
    if (
        (x.size or 0) > 1
        and x.rank > 1
        and (array := constants.literal(x)) is not None
        and constants.scalar(x) is not None
    ):
        return ops.const(array.flat[0], x.dtype)
    return None
