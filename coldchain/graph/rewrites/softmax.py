"""Softmax, along any axis, and whatever transposes and axes of size 1 lie between its steps."""

import math

from coldchain.graph import constants, ops, views
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import either_order, rewrite


@rewrite("RealDiv", "Mul")
def softmax(node: Node) -> Value | None:
    """e / sum(e) = softmax(x), where e = exp(x - max(x))"""
    for numerator, total in either_order(node) if node.op == "Mul" else [(node.inputs[0], node.inputs[1])]:
        exponential, axes = views.origin(numerator)
        if exponential.op != "Exp" or numerator.shape != node.output.shape:
            continue
        divisor = total if node.op == "RealDiv" else _inverted(total)
        axis = _reduced_axis(divisor, "Sum", numerator) if divisor else None
        if axis is not None and (logits := _before_shift(exponential.node.inputs[0], axes[axis])):
            return _moved_like(numerator, _along("Softmax", logits, axes[axis]))
    return None


@rewrite("Sub")
def log_softmax(node: Node) -> Value | None:
    """s - log(sum(exp(s))) = log_softmax(x), where s = x - max(x)"""
    shifted, logarithm = node.inputs
    inner = views.origin(logarithm)[0]
    if inner.op != "Log" or shifted.shape != node.output.shape:
        return None
    total = _moved_like(logarithm, inner.node.inputs[0])
    reduced = views.origin(total)[0]
    exponential = reduced.node.inputs[0] if reduced.op == "Sum" else reduced
    if exponential.op != "Exp" or exponential.node.inputs[0] is not shifted:
        return None
    axis = _reduced_axis(total, "Sum", exponential)
    logits = None if axis is None else _before_shift(shifted, axis)
    return logits and _along("LogSoftmax", logits, axis)


@rewrite("Exp")
def exp_of_log_softmax(node: Node) -> Value | None:
    (x,) = node.inputs
    return ops.elementwise("Softmax", x.node.inputs[0]) if x.op == "LogSoftmax" else None


@rewrite("SelectV2")
def softmax_where(node: Node) -> Value | None:
    """`softmax(x, where=m)` takes the maximum of select(m, x, -inf), and the sum of select(m, e, 0).

    The second select changes nothing where the result is kept: e is 0 there already, or else the row's sum is NaN.
    """
    mask, quotient, _ = node.inputs
    if quotient.op != "RealDiv" or quotient.node.inputs[0].op != "Exp":
        return None
    exponential, total = quotient.node.inputs
    reduced = views.origin(total)[0]
    terms = reduced.node.inputs[0] if reduced.op == "Sum" else reduced
    if not _is_masked(terms, mask, 0) or terms.node.inputs[1] is not exponential or terms.shape != exponential.shape:
        return None
    axis = _reduced_axis(total, "Sum", terms)
    logits = None if axis is None else _before_shift(exponential.node.inputs[0], axis)
    if logits is None or not _is_masked(logits, mask, -math.inf):
        return None
    return ops.rebuilt(node, [mask, _along("Softmax", logits, axis), node.inputs[2]]).output


def _is_masked(x: Value, mask: Value, fill: float) -> bool:
    return x.op == "SelectV2" and x.node.inputs[0] is mask and constants.scalar(x.node.inputs[2]) == fill


def _inverted(x: Value) -> Value | None:
    inner = views.origin(x)[0]
    if inner.op == "Reciprocal" or (inner.op == "RealDiv" and constants.scalar(inner.node.inputs[0]) == 1):
        return _moved_like(x, inner.node.inputs[-1]) if inner.node.inputs[-1].shape == inner.shape else None
    return None


def _before_shift(shifted: Value, axis: int | None) -> Value | None:
    """The x of `x - max(x, axis)`, laid out as `shifted` is."""
    difference, axes = views.origin(shifted)
    if difference.op != "Sub" or difference.dtype != "float32" or axis is None:
        return None
    x, largest = difference.node.inputs
    found = _reduced_axis(largest, "Max", x)
    return (
        _moved_like(shifted, x) if found is not None and found == axes[axis] and x.shape == difference.shape else None
    )


def _reduced_axis(kept: Value, op: str, x: Value) -> int | None:
    """The axis of x, if `kept` broadcasts against x as `op(x, axis, keepdims=True)` does."""
    reduced, places = views.origin(kept)
    listed = constants.integers(reduced.node.inputs[1]) if reduced.op == op else None
    if not listed or len(listed) != 1 or kept.rank > x.rank:
        return None
    (source, theirs), (base, ours) = views.origin(reduced.node.inputs[0]), views.origin(x)
    gone = theirs[listed[0]]
    if source is not base or gone is None:
        return None
    if not reduced.node.attrs.get("keep_dims"):
        del theirs[listed[0]]
    lined_up = [None] * (x.rank - kept.rank) + [None if place is None else theirs[place] for place in places]
    return ours.index(gone) if lined_up == [None if axis == gone else axis for axis in ours] else None


def _moved_like(moved: Value, x: Value) -> Value:
    """x in place of the origin of `moved`, whose shape it has."""
    base, steps = views.origin(moved)[0], []
    while moved is not base:
        steps.append(moved.node)
        moved = moved.node.inputs[0]
    for step in reversed(steps):
        x = ops.rebuilt(step, [x, step.inputs[1]]).output
    return x


def _along(op: str, x: Value, axis: int | None) -> Value:
    assert axis is not None
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    return ops.transpose(ops.elementwise(op, ops.transpose(x, order)), [*map(order.index, range(x.rank))])


REWRITES = [softmax, log_softmax, exp_of_log_softmax, softmax_where]
