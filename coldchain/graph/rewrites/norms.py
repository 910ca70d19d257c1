"""Layer, group and RMS norm end as `(x * rsqrt(mean(square) + epsilon)) * gain + bias`.

A variance keeps the formula that the model gave it, since `mean(x²) - mean(x)²` rounds in its own way.
"""

import math

from coldchain.graph import constants, ops, views
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import either_order, rewrite, used_once


@rewrite("Mul", "Pow", "SquaredDifference")
def square(node: Node) -> Value | None:
    """x x = x² = square(x)"""
    x, other = node.inputs
    if x.dtype != "float32":
        return None
    if node.op == "SquaredDifference":
        return ops.elementwise("Square", ops.sub(x, other)) if views.origin(other)[0].op == "Mean" else None
    is_square = x is other if node.op == "Mul" else constants.scalar(other) == 2 and x.shape == node.output.shape
    return ops.elementwise("Square", x) if is_square else None


@rewrite("RealDiv", "Reciprocal", "Pow")
def reciprocal_root(node: Node) -> Value | None:
    """x / sqrt(v) = x v^-0.5 = x rsqrt(v), for a variance."""
    if node.op == "Pow":
        v, exponent = node.inputs
        is_root = constants.scalar(exponent) == -0.5 and v.shape == node.output.shape
        return ops.elementwise("Rsqrt", v) if is_root and _is_variance(v) else None
    *numerator, root = node.inputs
    if root.op != "Sqrt" or not _is_variance(root.node.inputs[0]):
        return None
    inverse = ops.elementwise("Rsqrt", root.node.inputs[0])
    return ops.mul(numerator[0], inverse) if numerator else inverse


@rewrite("Mul")
def gain_last(node: Node) -> Value | None:
    """x (r gain) = (x gain) r = (x r) gain, which makes no second tensor of x's size."""
    for x, scale in either_order(node):
        if x.shape == scale.shape and (parts := _gained(scale)) and parts[0].op == "Rsqrt":
            return ops.mul(ops.mul(x, parts[0]), parts[1])
        if scale.op == "Rsqrt" and used_once(x) and (parts := _gained(x)) and parts[0].shape == node.output.shape:
            return ops.mul(ops.mul(parts[0], scale), parts[1]) if _is_variance(scale.node.inputs[0]) else None
    return None


@rewrite("AddV2")
def centre_first(node: Node) -> Value | None:
    """x s + (bias - mean(x) s) = (x - mean(x)) s + bias, where s = r gain, as Keras has it."""
    for scaled, shift in either_order(node):
        if scaled.op != "Mul" or shift.op not in ("Sub", "AddV2", "Mul"):
            continue
        for x, scale in either_order(scaled.node):
            if (_gained(scale) or [scale])[0].op == "Rsqrt" and (found := _shift_of(shift, x, scale)):
                centred = ops.mul(ops.sub(x, found[0]), scale)
                return ops.add(centred, found[1]) if found[1] else centred
    return None


@rewrite("Relu")
def drop_floor_of_variance(node: Node) -> Value | None:
    """max(mean(square(x)), 0) = mean(square(x))"""
    mean = views.origin(node.inputs[0])[0]
    return (
        node.inputs[0] if mean.op == "Mean" and mean.node.inputs[0].op == "Square" and mean.dtype == "float32" else None
    )


@rewrite("Mean")
def positions_before_groups(node: Node) -> Value | None:
    """A group norm's mean is that of its channels' means, which vector code takes from the image as it lies."""
    grouped, axes = node.inputs[0], constants.integers(node.inputs[1])
    if grouped.rank < 4 or axes != [*range(1, grouped.rank - 2), grouped.rank - 1] or grouped.dtype != "float32":
        return None
    if not (groups := grouped.shape[-2]) or not (channels := grouped.shape[-1]):
        return None
    batch, squared = ops.sizes(grouped)[0], grouped.op == "Square"
    x, positions = grouped.node.inputs[0] if squared else grouped, axes[:-1]
    image = x.node.inputs[0] if x.op == "Reshape" else x
    same_batch = image.shape[:1] == x.shape[:1] and (x.shape[0] or None not in (*image.shape[1:], *x.shape[1:]))
    if image is not x and image.rank > 2 and image.shape[-1] == groups * channels and same_batch:
        x, positions = image, list(range(1, image.rank - 1))
    means = ops.reduce("Mean", ops.elementwise("Square", x) if squared else x, positions)
    means = ops.reduce("Mean", ops.reshape(means, [batch, groups, channels]), [2])
    return ops.reshape(means, [batch, *[1] * (grouped.rank - 3), groups, 1]) if node.attrs.get("keep_dims") else means


def _shift_of(shift: Value, x: Value, scale: Value) -> tuple[Value, Value | None] | None:
    """The mean and the bias of `bias - mean s`, `-mean s + bias` or `-mean s`."""
    term, bias = (shift, None) if shift.op == "Mul" else shift.node.inputs[:: -1 if shift.op == "Sub" else 1]
    if term.op != "Mul" or scale not in term.node.inputs or (bias and not constants.is_constant(bias)):
        return None
    mean = term.node.inputs[term.node.inputs[0] is scale]
    if shift.op != "Sub":
        if mean.op != "Neg":
            return None
        mean = mean.node.inputs[0]
    return (mean, bias) if views.origin(mean)[0].op == "Mean" and views.origin(mean)[0].node.inputs[0] is x else None


def _gained(x: Value) -> tuple[Value, Value] | None:
    """The operands of a product with a constant."""
    if x.op != "Mul" or x.dtype != "float32" or constants.is_constant(x) or not constants.is_constant(x.node.inputs[1]):
        return None
    return x.node.inputs[0], x.node.inputs[1]


def _is_variance(v: Value) -> bool:
    """With its epsilon. It is then neither -0 nor -inf, where the spellings of a root differ."""
    if v.op != "AddV2" or v.dtype != "float32" or not 0 < (constants.scalar(v.node.inputs[1]) or 0) < math.inf:
        return False
    x = views.origin(v.node.inputs[0])[0]
    if x.op == "Relu":
        return views.origin(x.node.inputs[0])[0].op in ("Sub", "Mean")
    return x.op in ("Mean", "Sum") and views.origin(x.node.inputs[0])[0].op == "Square"
