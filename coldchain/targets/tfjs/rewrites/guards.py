"""Some rewrites wrap an op in a guard. The op inside is marked, so that it is not wrapped again."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from coldchain.graph import constants
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement, Rewrite

MARK = "guarded"


def guard(*ops: str, dtype: str | None = None) -> Callable[[Callable[[Node], Replacement]], Rewrite]:
    """Like `rewrite`, for unmarked nodes only, and only those whose first operand has `dtype` if one is given."""

    def declare(function: Callable[[Node], Replacement]) -> Rewrite:
        @wraps(function)
        def checked(node: Node) -> Replacement:
            applies = MARK not in node.attrs and (dtype is None or node.inputs[0].dtype == dtype)
            return function(node) if applies else None

        return Rewrite(ops, checked)

    return declare


def at_run_time(rules: Sequence[Rewrite]) -> list[Rewrite]:
    """The same rewrites, sparing constants: those are computed while writing, and TF.js never sees their ops."""

    def sparing(rule: Rewrite) -> Rewrite:
        @wraps(rule.apply)
        def checked(node: Node) -> Replacement:
            return None if node.outputs and constants.is_constant(node.output) else rule.apply(node)

        return Rewrite(rule.ops, checked)

    return [sparing(rule) for rule in rules]


def raw(value: Value) -> Value:
    """Marks a new node."""
    value.node.attrs[MARK] = True
    return value


def like(node: Node, *inputs: Value, op: str | None = None, **attrs: Any) -> Node:
    """A node with the same results, from other operands."""
    results = [(value.dtype, value.inferred_shape) for value in node.outputs]
    return Node(op or node.op, inputs, results, node.attrs | attrs, node.name)
