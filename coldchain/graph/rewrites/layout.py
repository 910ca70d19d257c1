"""Move data less: merge reshapes, cancel transposes and leave broadcasting to the ops that can do it."""

import math
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np

from coldchain.graph import constants, ops, shapes, views
from coldchain.graph.ir import Node, Shape, Value
from coldchain.graph.ops import rebuilt, with_rank
from coldchain.graph.rewriting import rewrite, used_once
from coldchain.graph.table import BROADCASTING, ELEMENTWISE, REDUCTIONS
from coldchain.graph.views import USUAL_RANK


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


@rewrite("Transpose")
def merge_moves(node: Node) -> Value | None:
    """Transposes with reshapes between them are one transpose, which has only the axes that it needs."""
    view = views.of(node.output)
    if not view or not all(map(used_once, view.steps[:-1])):
        view = views.of(node.output, longest=1)
    if not view:
        return None
    rank, highest = len(view.pieces), max(USUAL_RANK, *(step.rank for step in view.steps))
    merges = sum(step.op == "Transpose" for step in view.steps) > 1 and rank <= highest
    return view.built() if merges or node.output.rank > max(USUAL_RANK, rank) else None


@rewrite(*ELEMENTWISE, "Softmax")
def sink_reshapes(node: Node) -> Value | None:
    """f(reshape(x), c) = reshape(f(x, c)), to stay at a rank that accelerators take."""
    result = node.output
    if result.rank <= USUAL_RANK or result.shape.count(None) > 1 or constants.is_constant(result):
        return None
    shaped = next((x for x in node.inputs if x.op == "Reshape" and x.shape == result.shape), None)
    if shaped is None or (given := shaped.node.inputs[0].shape).count(None) != result.shape.count(None):
        return None
    first, *inner, last = result.shape
    merged = [
        (first, *inner[:at], a and b and a * b, *inner[at + 2 :], last) for at, (a, b) in enumerate(pairwise(inner))
    ]
    for shape in [given, *merged] if len(given) < result.rank else ():
        operands = [regrouped(x, result.shape, shape) for x in node.inputs]
        if all(operands) and (node.op != "Softmax" or _same_rows(shape, result.shape)):
            lower = rebuilt(node, [x for x in operands if x], shape).output
            return rebuilt(shaped.node, [lower, shaped.node.inputs[1]]).output
    return None


def regrouped(x: Value, old: Shape, new: Shape) -> Value | None:
    """x, which broadcasts against one shape, as it broadcasts against the same elements in another."""
    if x.size == 1:
        return ops.reshape(x, [])
    if 0 in old:
        return None
    prime = views.PRIMES[0]
    own = (1,) * (len(old) - x.rank) + x.shape
    axes = [(size or prime, mine != 1) for size, mine in zip(old, own, strict=True) if size != 1]
    runs = [(varies, math.prod(size for size, _ in run)) for varies, run in groupby(axes, itemgetter(1))]
    total, fixed = math.prod(size for _, size in runs), math.prod(filter(None, new))
    sizes: list[int] = []
    for size in new:
        if size == 1:
            sizes.append(1)
            continue
        (varies, left), length = runs.pop(0), size or total // fixed
        if left % length:
            return None
        runs[:0] = [(varies, left // length)] * (left > length)
        sizes.append((size or -1) if varies else 1)
    return ops.reshape(x, sizes)


@rewrite("Softmax", "LogSoftmax")
def sink_transposes_past_softmax(node: Node) -> Value | None:
    (x,) = node.inputs
    order = _order_of(x)
    if not order or order[-1] != x.rank - 1 or not used_once(x):
        return None
    return ops.transpose(ops.elementwise(node.op, x.node.inputs[0]), order)


@rewrite(*ELEMENTWISE)
def sink_transposes(node: Node) -> Value | None:
    """f(x.T, y.T, c) = f(x, y, c.T).T, which carries the transposes of a channels-first model to where they cancel."""
    varying = [operand for operand in node.inputs if not constants.is_constant(operand)]
    order = next(filter(None, map(_order_of, varying)), None)
    if not order or len(order) != node.output.rank or not any(_is_movable(x, node, order) for x in varying):
        return None
    if not all(_order_of(x) == order or _is_slender(x) or _is_smaller(x, node.output) for x in varying):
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
        fixed = node.output.fixed_shape
        if fixed is None or not all(x.op == "BroadcastTo" for x in node.inputs):
            return None
        return ops.broadcast_to(rebuilt(node, [x.node.inputs[0] for x in node.inputs]).output, fixed)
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
    is_spelt_out = node.inputs[1].op in ("Const", "Pack") and -1 not in shapes.entries(node.inputs[1])
    if wide.op == "BroadcastTo" and wide.node.inputs[0].size == 1 and is_spelt_out:
        operands = [ops.reshape(wide.node.inputs[0], []), node.inputs[1]]
        return ops.emit("BroadcastTo", operands, wide.dtype, node.output.shape)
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


def _same_rows(first: Shape, second: Shape) -> bool:
    same_count = math.prod(filter(None, first)) == math.prod(filter(None, second))
    return first[-1:] == second[-1:] and (first[-1] is not None or same_count)


def _order_of(x: Value) -> list[int] | None:
    return constants.integers(x.node.inputs[1]) if x.op == "Transpose" else None


def _is_movable(x: Value, user: Node, order: list[int]) -> bool:
    """Moving it neither adds a transpose nor makes one larger."""
    alone = used_once(x) or user.inputs.count(x) > 1 or user.op in ("Sigmoid", "Square")
    return _order_of(x) == order and alone and x.shape == user.output.shape


def _is_slender(x: Value) -> bool:
    """Such as a per-channel scale, for which any transpose is a reshape or very small."""
    return sum(size != 1 for size in x.shape[1:]) <= 1 and x.shape.count(1) >= 2


def _is_smaller(x: Value, result: Value) -> bool:
    """Such as a mask, which all heads share."""
    own = (1,) * (result.rank - x.rank) + x.shape
    return x.dtype == "bool" and any(mine == 1 and size != 1 for mine, size in zip(own, result.shape, strict=True))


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
