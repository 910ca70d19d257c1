"""From TensorFlow's ops to LiteRT's, whose names are upper case and whose attributes are the schema's options."""

from collections.abc import Callable, Sequence
from typing import Any

from coldchain.graph import ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement, Rewrite, sparing_constants


def at_run_time(*names: str) -> Callable[[Callable[[Node], Replacement]], Rewrite]:
    """Declare a rewrite that leaves arithmetic on constants alone, since that is done while writing."""
    return lambda function: sparing_constants([Rewrite(names, function)])[0]


def instead(node: Node, op: str, inputs: Sequence[Value], /, **options: Any) -> list[Value]:
    """Another op with the same types and shapes of results."""
    return Node(op, inputs, [(out.dtype, out.inferred_shape) for out in node.outputs], options, node.name).outputs


def builtin(op: str, *operands: ops.Operand, **options: Any) -> Value:
    """A broadcasting builtin, exactly as given: no later rewrite guards it or folds it."""
    return ops.elementwise(op, *operands, **options)


def shape_of(x: Value) -> Value:
    if x.fixed_shape is not None:
        return ops.vector(x.fixed_shape)
    return ops.emit("Shape", [x], "int32", (None if x.inferred_shape is None else x.rank,))


def as_value(size: ops.Size) -> Value:
    return size if isinstance(size, Value) else ops.const(size, "int32")
