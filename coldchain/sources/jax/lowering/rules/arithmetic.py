"""Elementwise arithmetic on floats, and logic."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.base import Array, formula, identity, in_jax, native, op

COMPARISONS = {
    "eq": "Equal",
    "ne": "NotEqual",
    "lt": "Less",
    "le": "LessEqual",
    "gt": "Greater",
    "ge": "GreaterEqual",
}
WHOLE_COMPARISONS = COMPARISONS | {f"{name}_to": COMPARISONS[name] for name in ("eq", "le", "lt")}
"""For integers and booleans, the total order is the usual one."""


def has_minus(x: Array) -> Array:
    """The sign bit, which only a division tells for zero."""
    return (x < 0) | (1 / x < 0)


def with_sign_of(x: Array, size: Array) -> Array:
    return jnp.where(x < 0, -size, size)


def horner(x: Array, coefficients: Sequence[Any]) -> Array:
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def integer_pow(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    squared = lax.square(integer_pow(x, y=y // 2))
    return squared * x if y % 2 else squared


def multiplying(rule: Rule) -> Rule:
    """`mul` may be asked for another type than its operands have."""

    def converted(a: Array, b: Array, *, out_dtype: Any) -> Array:
        return a.astype(out_dtype) * b.astype(out_dtype)

    def apply(site: Site, *operands: Value, **params: Any) -> Any:
        same = all(aval.dtype == site.result.dtype for aval in site.operands)
        return (rule if same else in_jax(converted))(site, *operands, **params)

    return apply


def _pow(site: Site, x: Value, y: Value) -> Value:
    return ops.elementwise("Pow", x, ops.cast(y, x.dtype))


def _rem(x: Array, y: Array) -> Array:
    """The result has the sign of x."""
    return with_sign_of(x, native("FloorMod", abs(x), abs(y)))


def _round(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return native("Round", x)
    whole = lax.floor(abs(x))
    return with_sign_of(x, jnp.where(abs(x) - whole >= 0.5, whole + 1, whole))


def _sign(site: Site, x: Value) -> Value:
    """Zeros and NaNs stay as they are."""
    return ops.select(ops.elementwise("Greater", x, 0), 1, ops.select(ops.elementwise("Less", x, 0), -1, x))


def _total_order(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, np.int32)
    return jnp.where(bits < 0, bits ^ np.iinfo(np.int32).max, bits)


def _in_total_order(compare: Callable[[Array, Array], Array]) -> Rule:
    return formula(lambda x, y: compare(_total_order(x), _total_order(y)))


def _nextafter(x: Array, y: Array) -> Array:
    away_from_zero = (y > x) == (x > 0)
    bits = lax.bitcast_convert_type(x, np.int32) + jnp.where(away_from_zero, 1, -1).astype(np.int32)
    moved = jnp.where(x == 0, 0, lax.bitcast_convert_type(bits, np.float32))  # the runtimes flush subnormals
    return jnp.where(jnp.isnan(x) | jnp.isnan(y), np.nan, jnp.where(x == y, y, moved))


def _as_integers(name: str) -> Rule:
    return lambda site, *operands: ops.elementwise(name, *(ops.cast(x, "int32") for x in operands))


def _select_n(site: Site, which: Value, *cases: Value) -> Value:
    if which.dtype == "bool":
        return ops.select(which, cases[-1], cases[0])
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        result = ops.select(ops.elementwise("GreaterEqual", which, index), case, result)
    return result


FLOAT: dict[str, Rule] = {
    **{name: op(comparison) for name, comparison in COMPARISONS.items()},
    "abs": op("Abs"),
    "add": op("AddV2"),
    "add_any": op("AddV2"),
    "ceil": op("Ceil"),
    "div": op("RealDiv"),
    "eq_to": _in_total_order(lax.eq),
    "floor": op("Floor"),
    "is_finite": formula(lambda x: abs(x) < np.inf),
    "le_to": _in_total_order(lax.le),
    "lt_to": _in_total_order(lax.lt),
    "max": op("Maximum"),
    "min": op("Minimum"),
    "mul": multiplying(op("Mul")),
    "neg": op("Neg"),
    "nextafter": formula(_nextafter),
    "pow": _pow,
    "rem": formula(_rem),
    "round": in_jax(_round),
    "rsqrt": op("Rsqrt"),
    "sign": _sign,
    "sqrt": op("Sqrt"),
    "square": op("Square"),
    "sub": op("Sub"),
}

BOOL: dict[str, Rule] = {
    **{name: _as_integers(comparison) for name, comparison in WHOLE_COMPARISONS.items()},
    **dict.fromkeys(("and", "min"), op("LogicalAnd")),
    **dict.fromkeys(("or", "max", "add", "add_any"), op("LogicalOr")),
    "mul": multiplying(op("LogicalAnd")),
    "not": op("LogicalNot"),
    "sign": identity,
    "xor": _as_integers("NotEqual"),
}

NUMBERS: dict[str, Rule] = {
    "clamp": formula(lambda low, x, high: lax.min(lax.max(x, low), high)),
    **dict.fromkeys(("fma", "fmuladd"), formula(lambda a, b, c: a * b + c)),
    "integer_pow": in_jax(integer_pow),
    "one_minus_square": formula(lambda x: (1 + x) * (1 - x)),
    "polynomial": formula(lambda x, *coefficients: horner(x, coefficients[::-1])),
}

PART_BY_PART: dict[str, Rule] = {"select_n": _select_n}
