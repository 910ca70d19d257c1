"""What many rewrites need."""

from typing import Any

from coldchain.graph import ops, shapes
from coldchain.graph.ir import Node, Shape, Value
from coldchain.graph.table import BROADCASTING as BROADCASTING


def reapplied(node: Node, operands: list[Value], shape: Shape | None = None) -> Value:
    """The same op on other operands. Without a shape, the op is elementwise."""
    if shape is None:
        shape = shapes.broadcast(*operands)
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
