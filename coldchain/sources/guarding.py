"""Make a model refuse the sizes that it was not converted for."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from coldchain.core.records import TensorSpec
from coldchain.graph import checks, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.sources import sizes


def _op(name: str) -> Callable[..., Value]:
    return lambda *operands: reduce(partial(ops.elementwise, name), map(ops.scalar, operands))


IN_GRAPH: dict[object, Callable[..., Any]] = {
    **dict.fromkeys(("mod", ast.Mod), _op("FloorMod")),
    **dict.fromkeys(("floordiv", ast.FloorDiv), _op("FloorDiv")),
    "min": _op("Minimum"),
    "max": _op("Maximum"),
    ast.Add: _op("AddV2"),
    ast.Sub: _op("Sub"),
    ast.Mult: _op("Mul"),
    ast.Pow: lambda base, power: _op("Mul")(*[base] * power),
    ast.USub: partial(_op("Sub"), 0),
    ast.Eq: _op("Equal"),
    ast.NotEq: _op("NotEqual"),
    ast.LtE: _op("LessEqual"),
    ast.GtE: _op("GreaterEqual"),
    ast.Lt: _op("Less"),
    ast.Gt: _op("Greater"),
}


def guard(
    graph: Graph, inputs: Mapping[str, TensorSpec], constraints: Sequence[str], tied: Sequence[str] | None = None
) -> None:
    """Check the constraints, and that axes with one word are equal: for all words, or for the `tied` ones."""
    axes: dict[str, tuple[str, int]] = {}
    for name, spec in inputs.items():
        for axis, word in enumerate(spec.shape or ()):
            is_repeated = isinstance(word, str) and axes.setdefault(word, (name, axis)) != (name, axis)
            if is_repeated and (tied is None or word in tied):
                first, first_axis = axes[str(word)]
                same = IN_GRAPH[ast.Eq](ops.sizes(graph.inputs[first])[first_axis], ops.sizes(graph.inputs[name])[axis])
                message = (
                    f"The model needs axis {first_axis} of {first} and axis {axis} of {name} to have one size, {word}."
                )
                graph.effects.append(checks.require(same, message))
    for constraint in sizes.about(constraints, axes):
        if words := sizes.words(constraint):
            graph.effects.append(check(graph, constraint, {word: axes[word] for word in words}))


def check(graph: Graph, constraint: str, axes: Mapping[str, tuple[str, int]]) -> Node:
    """`axes` has the input and the axis that each word stands for."""
    size_of = {word: ops.sizes(graph.inputs[name])[axis] for word, (name, axis) in axes.items()}
    legend = " and ".join(f"{word} is axis {axis} of {name}" for word, (name, axis) in sorted(axes.items()))
    return checks.require(
        sizes.evaluate(constraint, size_of, IN_GRAPH), f"The model needs {constraint}, where {legend}."
    )
