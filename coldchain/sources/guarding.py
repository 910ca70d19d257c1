"""Make a model refuse the sizes that it was not converted for."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from coldchain.core.records import TensorSpec
from coldchain.graph import checks, ops
from coldchain.graph.ir import Graph, Value
from coldchain.sources import sizes


def _op(name: str) -> Callable[..., Value]:
    return lambda *operands: reduce(partial(ops.elementwise, name), map(_as_value, operands))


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
    size_of: dict[str, Any] = {}
    first_seen: dict[str, str] = {}
    for name, spec in inputs.items():
        for axis, word in enumerate(spec.shape or ()):
            if isinstance(word, str):
                size, place = ops.sizes(graph.inputs[name])[axis], f"axis {axis} of {name}"
                if word not in size_of:
                    size_of[word], first_seen[word] = size, place
                elif tied is None or word in tied:
                    message = f"The model needs {first_seen[word]} and {place} to have one size, {word}."
                    graph.effects.append(checks.require(IN_GRAPH[ast.Eq](size_of[word], size), message))
    for constraint in sizes.about(constraints, size_of):
        if words := sorted(sizes.words(constraint)):
            legend = " and ".join(f"{word} is {first_seen[word]}" for word in words)
            condition = sizes.evaluate(constraint, size_of, IN_GRAPH)
            graph.effects.append(checks.require(condition, f"The model needs {constraint}, where {legend}."))


def _as_value(size: ops.Size) -> Value:
    return size if isinstance(size, Value) else ops.const(size, "int32")
