"""Ops that rewrites treat alike."""

from typing import Any

from coldchain.graph import ops
from coldchain.graph.ir import Node, Shape, Value

UNARY = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cast", "Ceil", "Cos", "Cosh", "Elu", "Erf", "Erfc"),
    *("Exp", "Expm1", "Floor", "IsFinite", "IsInf", "IsNan", "LeakyRelu", "Log", "Log1p", "LogicalNot", "Neg"),
    *("Reciprocal", "Relu", "Relu6", "Round", "Rsqrt", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Sqrt"),
    *("Square", "Tan", "Tanh"),
)
BROADCASTING = (
    *("AddV2", "Atan2", "BitwiseAnd", "Equal", "FloorDiv", "FloorMod", "Greater", "GreaterEqual", "Less", "LessEqual"),
    *("LogicalAnd", "LogicalOr", "Maximum", "Minimum", "Mul", "NotEqual", "Pow", "RealDiv", "SelectV2"),
    *("SquaredDifference", "Sub"),
)
ELEMENTWISE = UNARY + BROADCASTING
REDUCTIONS = ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
LINEAR_LAYERS = ("Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "MatMul")


def reapplied(node: Node, operands: list[Value], shape: Shape | None = None) -> Value:
    """The same op on other operands. Without a shape, the op is elementwise."""
    if shape is None:
        shape = ops.broadcast_shape(*(operand.shape for operand in operands))
    return Node(node.op, operands, [(node.output.dtype, shape)], dict(node.attrs), node.name).output


def with_rank(x: Value, rank: int) -> Value:
    """Leading axes of size 1, as broadcasting adds them."""
    return x if x.rank == rank else ops.reshape(x, [1] * (rank - x.rank) + ops.sizes(x))


def either_order(node: Node) -> list[tuple[Value, Value]]:
    first, second = node.inputs
    return [(first, second), (second, first)]


def like(node: Node, *inputs: Value, op: str | None = None, **attrs: Any) -> Node:
    """A node with the same results, from other operands."""
    results = [(value.dtype, value.inferred_shape) for value in node.outputs]
    return Node(op or node.op, inputs, results, node.attrs | attrs, node.name)
