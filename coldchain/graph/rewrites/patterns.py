"""Find, among JAX's primitives, the ops that runtimes have a fast kernel for."""

import math

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import either_order, rewrite, used_once
from coldchain.graph.table import REDUCTIONS


@rewrite("Maximum")
def relu(node: Node) -> Value | None:
    """max(x, 0) = relu(x)"""
    for x, bound in either_order(node):
        if x.dtype == "float32" and constants.scalar(bound) == 0 and x.shape == node.output.shape:
            return ops.elementwise("Relu", x)
    return None


@rewrite("Minimum")
def relu6(node: Node) -> Value | None:
    """min(relu(x), 6) = relu6(x)"""
    for x, bound in either_order(node):
        if x.op == "Relu" and constants.scalar(bound) == 6 and x.shape == node.output.shape:
            return ops.elementwise("Relu6", x.node.inputs[0])
    return None


@rewrite("Reshape")
def keep_reduced_axes(node: Node) -> Value | None:
    """A reshape that puts the reduced axes back is `keep_dims`."""
    reduced = node.inputs[0]
    axes = _axes(reduced) if reduced.op in REDUCTIONS and used_once(reduced) else None
    if axes is None:
        return None
    kept = ops.reduce(reduced.op, reduced.node.inputs[0], axes, keep_dims=True)
    return kept if kept.shape == node.output.shape and kept.shape.count(None) <= 1 else None


@rewrite("RealDiv", "Mul")
def mean(node: Node) -> Value | None:
    """sum(x) / n = mean(x), also with a reshape in between."""
    shaped, count = node.inputs
    total = _unshaped(shaped)
    axes = _axes(total) if total.op == "Sum" else None
    if not axes or total.dtype != "float32" or shaped.shape != node.output.shape:
        return None
    x = total.node.inputs[0]
    terms = math.prod(x.shape[axis] or 0 for axis in axes) or math.nan
    if constants.scalar(count) != (terms if node.op == "RealDiv" else float(np.float32(1 / terms))):
        return None
    average = ops.reduce("Mean", x, axes, total.node.attrs.get("keep_dims", False))
    return average if shaped is total else ops.emit("Reshape", [average, shaped.node.inputs[1]], x.dtype, shaped.shape)


@rewrite("RealDiv")
def average_pool(node: Node) -> Value | None:
    """(avg_pool(x) n) / n = avg_pool(x). JAX has only a window's sum, which is lowered as its average times n."""
    total, count = node.inputs
    if total.op != "Mul" or total.node.inputs[0].op != "AvgPool" or not constants.scalar(count):
        return None
    average, factor = total.node.inputs
    return (
        average if constants.scalar(factor) == constants.scalar(count) and average.shape == node.output.shape else None
    )


def _unshaped(x: Value) -> Value:
    return x.node.inputs[0] if x.op == "Reshape" else x


def _axes(reduced: Value) -> list[int] | None:
    x, axes = reduced.node.inputs
    listed = constants.integers(axes)
    return None if listed is None else sorted(axis % max(1, x.rank) for axis in listed)
