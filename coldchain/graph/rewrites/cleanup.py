"""Remove what does nothing, and compute what is small and constant."""

import math

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement, either_order, rewrite
from coldchain.graph.table import EVALUATORS


@rewrite("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
def drop_identity(node: Node) -> Replacement:
    return node.inputs


@rewrite(*EVALUATORS)
def fold_small_constants(node: Node) -> Value | None:
    for operand in node.inputs:
        if operand.node.op != "Const":
            return None
    if not constants.is_constant(node.output):
        return None
    return ops.const(constants.evaluate(node.output), name=constants.label(node.output))


@rewrite("Shape", "ShapeN", "Size")
def fold_fixed_shapes(node: Node) -> Replacement:
    """Grappler does not trust an input's shape, so it leaves these."""
    known = [x.size if node.op == "Size" else x.fixed_shape for x in node.inputs]
    return None if None in known else [ops.const(each, node.output.dtype) for each in known]


@rewrite("Cast")
def drop_cast(node: Node) -> Value | None:
    return node.inputs[0] if node.inputs[0].dtype == node.output.dtype else None


@rewrite("AddV2", "Sub", "Mul", "RealDiv")
def drop_neutral_operand(node: Node) -> Value | None:
    """x + 0 = x - 0 = x * 1 = x / 1 = x. There is no such rule for x * 0, which is NaN for some x."""
    neutral = 0 if node.op in ("AddV2", "Sub") else 1
    for x, other in either_order(node)[: 2 if node.op in ("AddV2", "Mul") else 1]:
        if constants.scalar(other) == neutral and x.shape == node.output.shape:
            return x
    return None


@rewrite("LogicalAnd", "LogicalOr")
def drop_neutral_truth(node: Node) -> Value | None:
    """x and true = x or false = x"""
    for x, other in either_order(node):
        small = other.node.inputs[0] if other.op == "BroadcastTo" else other
        if constants.scalar(small) != (node.op == "LogicalAnd"):
            continue
        if x.shape == node.output.shape:
            return x
        x = ops.with_rank(x, node.output.rank)
        given = ops.sizes(other) if small is other else ops.items(other.node.inputs[1], other.shape)
        sizes = zip(ops.sizes(x), [1] * (x.rank - other.rank) + given, strict=True)
        return ops.broadcast_to(x, [theirs if own == 1 else own for own, theirs in sizes])
    return None


@rewrite("Maximum", "Minimum")
def drop_infinite_bound(node: Node) -> Value | None:
    """max(x, -inf) = min(x, inf) = x"""
    for x, bound in either_order(node):
        if (
            constants.scalar(bound) == (-math.inf if node.op == "Maximum" else math.inf)
            and x.shape == node.output.shape
        ):
            return x
    return None


@rewrite("Slice", "StridedSlice", "Pad", "PadV2", "Tile", "BroadcastTo")
def drop_copy(node: Node) -> Value | None:
    """A slice, padding or broadcast that keeps the shape keeps the tensor."""
    x = node.inputs[0]
    forwards = node.op != "StridedSlice" or min(constants.integers(node.inputs[3]) or [0]) > 0
    return x if forwards and x.fixed_shape is not None and x.fixed_shape == node.output.fixed_shape else None


@rewrite("SelectV2")
def drop_settled_select(node: Node) -> Value | None:
    """select(true, a, b) = a"""
    condition = constants.scalar(node.inputs[0])
    chosen = node.inputs[1 if condition else 2]
    if condition is not None and chosen.size == 1 and node.output.fixed_shape is not None:
        return ops.broadcast_to(chosen, node.output.fixed_shape)
    return chosen if condition is not None and chosen.shape == node.output.shape else None


@rewrite("AddV2", "Mul", "Maximum", "Minimum")
def constant_last(node: Node) -> Value | None:
    """c + x = x + c. Grappler orders operands by name, and fusing looks for the constant on the right."""
    first, second = node.inputs
    if constants.is_constant(first) and not constants.is_constant(second):
        return rebuilt(node, [second, first]).output
    return None
