"""Constraints on dynamic dimensions, in JAX's notation, evaluated for actual sizes."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice, product
from typing import Any

from coldchain.core.errors import ConfigError
from coldchain.core.records import Signature, TensorSpec

Sizes = dict[str, int]

FUNCTIONS: dict[str, Callable[..., int]] = {"mod": operator.mod, "floordiv": operator.floordiv, "min": min, "max": max}
OPERATORS: dict[Any, Callable[..., Any]] = {
    **FUNCTIONS,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.LtE: operator.le,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
}
FARTHEST = 4096  # how far from a size to look for another that is allowed


def dimensions(specs: Iterable[TensorSpec]) -> list[str]:
    return list(dict.fromkeys(size for spec in specs for size in spec.shape or () if isinstance(size, str)))


def found_in(arrays: Mapping[str, Any], specs: Mapping[str, TensorSpec]) -> Sizes:
    """The dynamic dimensions of one call, or of some of its inputs."""
    axes = (pair for name, x in arrays.items() for pair in zip(specs[name].shape or (), x.shape, strict=False))
    return {word: size for word, size in axes if isinstance(word, str)}


def shape_at(spec: TensorSpec, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[size] if isinstance(size, str) else size for size in spec.shape or ()]


def fixed_in(signature: Signature, fixed: Mapping[str, int]) -> Signature:
    def specs(each: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
        return {
            name: TensorSpec(dtype=spec.dtype, shape=spec.shape and tuple(fixed.get(str(n), n) for n in spec.shape))
            for name, spec in each.items()
        }

    return signature.model_copy(update={"inputs": specs(signature.inputs), "outputs": specs(signature.outputs)})


def words(text: str) -> set[str]:
    return set(re.findall(r"\b[^\W\d]\w*", text)) - FUNCTIONS.keys()


def about(constraints: Sequence[str], names: Iterable[str]) -> list[str]:
    """The constraints that speak of these dimensions and no others."""
    known = set(names)
    return [constraint for constraint in constraints if words(constraint) <= known]


def holds(constraint: str, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(constraint, sizes))
    except ZeroDivisionError:
        return False
    except (SyntaxError, KeyError, TypeError):
        raise ConfigError(
            f"The constraint {constraint!r} cannot be read. Write it like `length <= 512` or `mod(height, 8) == 0`."
        ) from None


def require_known(constraints: Sequence[str], entries: Sequence[Sequence[str]]) -> None:
    """Each constraint must be readable, and about the dimensions of one of these entry points."""
    for constraint in constraints:
        holds(constraint, dict.fromkeys(words(constraint), 1))
        if not isinstance(_parse(constraint), ast.Compare):
            raise ConfigError(f"The constraint {constraint!r} compares nothing. Write it like `length <= 512`.")
        if not any(about([constraint], names) for names in entries):
            known = ", ".join(dict.fromkeys(word for names in entries for word in names)) or "none"
            raise ConfigError(
                f"The constraint {constraint!r} is not about the dynamic dimensions of any one entry point "
                f"({known}). Use the words from the shapes in `inputs`."
            )


def tidied(constraint: str) -> str:
    """`length - 1 <= 511` as `length <= 512`."""
    if match := re.fullmatch(r"(\w+|floordiv\(\w+, \d+\)) ([+-]) (\d+) ([<>]=) (\d+)", constraint):
        size, sign, offset, relation, bound = match.groups()
        return f"{size} {relation} {int(bound) - int(sign + offset)}"
    if match := re.fullmatch(r"- (\w+|floordiv\(\w+, \d+\)) \+ (\d+) >= 0", constraint):
        return f"{match[1]} <= {match[2]}"
    return constraint


def broken(constraints: Sequence[str], sizes: Mapping[str, int]) -> list[str]:
    return [constraint for constraint in about(constraints, sizes) if not holds(constraint, sizes)]


def varied(sizes: Sizes, name: str, constraints: Sequence[str]) -> Sizes | None:
    """Allowed sizes in which this dimension differs: smaller if it can be, and alone if it can be."""
    tied = {word for constraint in about(constraints, sizes) if name in words(constraint) for word in words(constraint)}
    others = [size for size in _nearest(sizes[name] * 3 // 4, sizes[name]) if size != sizes[name]]
    # Equal dimensions could be mixed up unnoticed, and padding often differs between odd and even sizes.
    others.sort(key=lambda size: (size > sizes[name], size in sizes.values(), size % 2 == sizes[name] % 2))
    for size in others:
        if not broken(constraints, sizes | {name: size}):
            return sizes | {name: size}
    for partner in sorted(tied - {name}):
        for size, partner_size in product(others[:32], islice(_nearest(sizes[partner]), 512)):
            if not broken(constraints, trial := sizes | {name: size, partner: partner_size}):
                return trial
    return None


def typical(specs: Sequence[TensorSpec], constraints: Sequence[str], inner: int = 32) -> Sizes:
    """Sizes to use where no example gives any: a small batch, and the allowed size nearest to `inner` elsewhere."""
    leading = {spec.shape[0] for spec in specs if spec.shape and len(spec.shape) > 1}
    sizes: Sizes = {}
    for name in dimensions(specs):
        allowed = (n for n in _nearest(4 if name in leading else inner) if not broken(constraints, sizes | {name: n}))
        if (size := next(allowed, None)) is None:
            raise ConfigError(f"No size of {name} was found that meets `constraints`. Correct them, or give examples.")
        sizes[name] = size
    return sizes


def _nearest(size: int, turn: int = 0) -> Iterator[int]:
    """Sizes from 1 up to well past `size` and `turn`, the nearest to `size` first."""
    return iter(sorted(range(max(1, size - FARTHEST), max(size, turn) + FARTHEST), key=lambda n: abs(n - size)))


@cache
def _parse(constraint: str) -> ast.expr:
    return ast.parse(constraint.strip().replace("^", "**"), mode="eval").body


def evaluate(text: str, sizes: Mapping[str, Any], operators: Mapping[Any, Callable[..., Any]] = OPERATORS) -> Any:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.Call(ast.Name(name), arguments):
                return operators[name](*map(value, arguments))
            case ast.UnaryOp(sign, operand):
                return operators[type(sign)](value(operand))
            case ast.BinOp(left, op, right):
                return operators[type(op)](value(left), value(right))
            case ast.Compare(left, [relation], [right]):
                return operators[type(relation)](value(left), value(right))
        raise SyntaxError

    return value(_parse(text))
