"""Compute equal things once. Grappler does this too, but rewrites make new equals, above all for dynamic sizes."""

from collections.abc import Callable, Hashable

import numpy as np

from coldchain.graph import rewriting, verifying
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.table import Trait, having

PURE = having(Trait.PURE)


def merge_equal_nodes(model: Model) -> None:
    for graph in model.graphs():
        rewriting.sweep(graph, [rewriting.Rewrite(PURE, _twin_finder())])
    verifying.after("merge_equal_nodes", model)


def _twin_finder() -> Callable[[Node], Value | None]:
    first: dict[Hashable, Node] = {}
    return lambda node: None if (twin := first.setdefault(_identity(node), node)) is node else twin.output


def _identity(node: Node) -> Hashable:
    attrs = frozenset([(name, _hashable(value)) for name, value in node.attrs.items()]) if node.attrs else None
    result = node.output
    return node.op, attrs, result.dtype, result.inferred_shape, *node.inputs


def _hashable(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return tuple(value.flat) if value.dtype.kind == "O" else value.tobytes()
    return repr(value)
