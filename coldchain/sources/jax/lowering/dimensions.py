"""Symbolic sizes, worked out in the graph from the shapes of its inputs."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import jax

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.graph.ops import Size
from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.dtypes import Refusal

OPERATIONS: dict[str, tuple[str, Any]] = {
    "add": ("AddV2", operator.add),
    "mul": ("Mul", operator.mul),
    "floordiv": ("FloorDiv", operator.floordiv),
    "mod": ("FloorMod", operator.mod),
    "max": ("Maximum", max),
    "min": ("Minimum", min),
}


class Dimensions:
    def __init__(self, variables: dict[str, Value]) -> None:
        self.variables = variables
        self._sizes: dict[str, Size] = {}

    @classmethod
    def read_from(cls, arguments: Sequence[Value], avals: Sequence[compat.Aval]) -> "Dimensions":
        """Solve for the variables, each from an axis whose size is linear in it and otherwise known."""
        axes = [
            (dimension, size)
            for argument, aval in zip(arguments, avals, strict=True)
            if any(map(jax.export.is_symbolic_dim, aval.shape))
            for dimension, size in zip(aval.shape, ops.sizes(argument), strict=True)
            if jax.export.is_symbolic_dim(dimension)
        ]
        solved = cls({})
        while any(solved._solve(dimension, size) for dimension, size in axes):
            pass
        return solved

    def _solve(self, dimension: compat.Dimension, size: Size) -> bool:
        known: list[Size] = [0]
        unknown = []
        for scale, factors in compat.terms(dimension):
            try:
                known.append(_fold("mul", [*map(self._factor, factors), -scale]))
            except Refusal:
                unknown.append((scale, factors))
        match unknown:
            case [(scale, [factor])] if factor.var:
                rest = _apply("add", size, _fold("add", known))
                self.variables[factor.var] = ops.scalar(_apply("floordiv", rest, scale))
                return True
        return False

    def size(self, dimension: compat.Dimension) -> Size:
        if not jax.export.is_symbolic_dim(dimension):
            return int(dimension)
        text = str(dimension)
        if text not in self._sizes:
            self._sizes[text] = self._sum(dimension)
        return self._sizes[text]

    def _sum(self, expression: compat.Dimension) -> Size:
        terms = compat.terms(expression)
        return _fold("add", [_fold("mul", [*map(self._factor, factors), scale]) for scale, factors in terms])

    def _factor(self, factor: Any) -> Size:
        if factor.var is None:
            return _fold(factor.operation, [self._sum(operand) for operand in factor.operands])
        if factor.var not in self.variables:
            raise Refusal(f"the dimension '{factor.var}' is not the size of any input's axis")
        return self.variables[factor.var]


def may_be_zero(dimension: compat.Dimension) -> bool:
    """JAX can prove little of a product, so what it cannot prove is tried at the smallest sizes and at a large one."""
    if not jax.export.is_symbolic_dim(dimension) or compat.bounds(dimension)[0] >= 1:
        return False
    names = sorted(dimension._get_vars())
    ranges = [compat.bounds(jax.export.symbolic_shape(name, scope=dimension.scope)[0]) for name in names]
    choices = [{int(min(low + more, high)) for more in (0, 1, 2, 1000)} for low, high in ranges]
    points: Any = (dict(zip(names, point, strict=True)) for point in product(*choices))
    return any(Dimensions(point).size(dimension) == 0 for point in points)


def _fold(operation: str, operands: list[Size]) -> Size:
    return reduce(lambda a, b: _apply(operation, a, b), operands)


def _apply(operation: str, a: Size, b: Size) -> Size:
    op, function = OPERATIONS[operation]
    if not isinstance(a, Value) and not isinstance(b, Value):
        return int(function(a, b))
    return a if (operation, b) in (("add", 0), ("mul", 1), ("floordiv", 1)) else ops.elementwise(op, a, b)
