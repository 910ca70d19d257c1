"""Products of two activations, as in attention: the same whichever way their axes were named, and with few copies."""

import math

from coldchain.graph import constants, ops, shapes, views
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import rewrite, used_once
from coldchain.graph.table import LINEAR_LAYERS
from coldchain.graph.views import Piece, View

SMALLEST_SCALE = 2.0**-10


@rewrite("BatchMatMulV2")
def swap_flipped_operands(node: Node) -> Value | None:
    """a' b' = (b a)'. An einsum puts the values on the left, and transposes the result in any case."""
    a, b = node.inputs
    return ops.flipped(ops.matmul(b, a)) if all(shapes.flips(node.attrs)) and a.rank == b.rank else None


@rewrite("Mul", "RealDiv")
def scale_queries(node: Node) -> Value | None:
    """(q k') c = (q c) k'. From there the factor may fold into a layer's weights."""
    scores, factor = node.inputs
    number = constants.scalar(factor)
    if not number or scores.dtype != "float32" or scores.shape != node.output.shape:
        return None
    steps = []
    while scores.op in views.MOVES and used_once(scores):
        steps.append(scores.node)
        scores = scores.node.inputs[0]
    shrinks = SMALLEST_SCALE <= abs(number if node.op == "Mul" else 1 / number) <= 1
    if scores.op != "BatchMatMulV2" or not used_once(scores) or not shrinks:
        return None
    queries, keys = scores.node.inputs
    # A layer takes the factor whatever the sizes, or entry points would each store their own weights.
    is_costlier = (queries.size or 0) > (scores.size or math.inf) and not _comes_from_layer(queries)
    if is_costlier or constants.is_constant(queries) or constants.is_constant(keys):
        return None
    result = ops.rebuilt(scores.node, [_scaled(queries, node.op, number), keys]).output
    for step in reversed(steps):
        result = ops.rebuilt(step, [result, step.inputs[1]]).output
    return result


def _comes_from_layer(x: Value) -> bool:
    while x.op in views.MOVES or (x.op == "AddV2" and constants.is_constant(x.node.inputs[1])):
        x = x.node.inputs[0]
    return x.op in LINEAR_LAYERS


def _scaled(x: Value, op: str, number: float) -> Value:
    if x.op in views.MOVES and used_once(x):
        return ops.rebuilt(x.node, [_scaled(x.node.inputs[0], op, number), x.node.inputs[1]]).output
    return ops.elementwise(op, x, number)


@rewrite("BatchMatMulV2")
def share_repeated_heads(node: Node) -> Value | None:
    """Heads that read copies of one matrix are one product with more rows, so keys and values are never repeated."""
    flips = shapes.flips(node.attrs)
    for side in (1, 0):
        repeated, other = node.inputs[side], node.inputs[1 - side]
        view = views.of(repeated, (*views.MOVES, *views.REPEATS))
        if not view or repeated.shape[:-2] != other.shape[:-2] or 0 in other.shape:
            continue
        batch = [piece for axis in view.axes[:-2] for piece in axis]
        if all(piece.stride for piece in batch) or not all(piece.stride for axis in view.axes[-2:] for piece in axis):
            continue
        if any(len(axis) > 1 and size is None for axis, size in zip(view.axes, repeated.shape[:-2], strict=False)):
            continue
        # Both ways round, this is rows times the repeated matrix.
        flip_rows, flip_repeated = (flips[0], flips[1]) if side else (not flips[1], not flips[0])
        product = _grouped(ops.flipped(other) if flip_rows else other, view, flip_repeated)
        return product if side else ops.flipped(product)
    return None


def _grouped(x: Value, view: View, flip: bool) -> Value:
    *outer, rows, depth = ops.sizes(x)
    pieces: list[tuple[Piece, ops.Size]] = [
        (piece, size if len(axis) == 1 else piece.size)
        for axis, size in zip(view.axes[:-2], outer, strict=True)
        for piece in axis
    ]
    own, copies = ([at for at, (piece, _) in enumerate(pieces) if bool(piece.stride) == kind] for kind in (True, False))
    sizes, order = [size for _, size in pieces], [*own, *copies, len(pieces), len(pieces) + 1]
    ones: list[ops.Size] = [1] * (len(outer) - len(own))
    x = ops.transpose(ops.reshape(x, [*sizes, rows, depth]), order)
    x = ops.reshape(x, [*ones, *(sizes[at] for at in own), ops.product([*(sizes[at] for at in copies), rows]), depth])
    axes = [*([] for _ in ones), *([pieces[at][0]] for at in own), *view.axes[-2:]]
    matrices = View(view.source, axes, view.dynamic).built()
    columns = ops.sizes(matrices)[-2 if flip else -1]
    product = ops.reshape(ops.matmul(x, matrices, False, flip), [*(sizes[at] for at in (*own, *copies)), rows, columns])
    return ops.reshape(ops.transpose(product, [*map(order.index, range(len(order)))]), [*outer, rows, columns])
