"""Some rewrites wrap an op in a guard. The op inside is marked, so that it is not wrapped again."""

from collections.abc import Callable
from functools import wraps

from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement, Rewrite


def guard(*ops: str, dtype: str | None = None) -> Callable[[Callable[[Node], Replacement]], Rewrite]:
    """Like `rewrite`, for unmarked nodes only, and only those whose first operand has `dtype` if one is given."""

    def declare(function: Callable[[Node], Replacement]) -> Rewrite:
        @wraps(function)
        def checked(node: Node) -> Replacement:
            applies = not node.guarded and (dtype is None or node.inputs[0].dtype == dtype)
            return function(node) if applies else None

        return Rewrite(ops, checked)

    return declare


def raw(value: Value) -> Value:
    """Marks a new node."""
    value.node.guarded = True
    return value
