"""Elementwise functions in simpler ones, to about float32's precision at every size of operand."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.graph.ops import add, div, elementwise, mul, select, sub

absolute, exp, log, log1p, expm1, sqrt, square, neg, tanh, floor = (
    partial(elementwise, op) for op in ("Abs", "Exp", "Log", "Log1p", "Expm1", "Sqrt", "Square", "Neg", "Tanh", "Floor")
)
less, equal, maximum, minimum = (partial(elementwise, op) for op in ("Less", "Equal", "Maximum", "Minimum"))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    *rest, second, top = coefficients
    return reduce(lambda total, coefficient: add(mul(total, x), coefficient), rest[::-1], add(mul(x, top), second))


def _erfc(x: Value) -> Value:
    """erfc(z) = t exp(P(t) - z²) with t = 1 / (1 + z / 2), to 1.2e-7 for z >= 0 (Numerical Recipes, 6.2)."""
    t = div(1, add(mul(absolute(x), 0.5), 1))
    low = (-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806)
    high = (0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277)
    tail = mul(t, exp(sub(polynomial(t, (*low, *high)), square(x))))
    return select(less(x, 0), sub(2, tail), tail)


def _erf(x: Value) -> Value:
    """Taylor's series near zero, where 1 - erfc(x) would cancel."""
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    return select(less(absolute(x), 0.5), mul(x, polynomial(square(x), series)), sub(1, _erfc(x)))


def _log1p(x: Value) -> Value:
    """log(1 + x) = 2 atanh(x / (2 + x)), by its series near zero, where XNNPACK's log has few right digits."""
    s = div(x, add(x, 2))
    return select(
        less(absolute(x), 0.4), mul(s, polynomial(square(s), [2 / n for n in range(1, 14, 2)])), log(add(x, 1))
    )


def _expm1(x: Value) -> Value:
    """exp(x) - 1 = tanh(x / 2) (exp(x) + 1), which does not cancel."""
    return mul(tanh(mul(x, 0.5)), add(exp(x), 1))


def _sinh(x: Value) -> Value:
    return mul(tanh(x), elementwise("Cosh", x))


def _cosh(x: Value) -> Value:
    """Halving before squaring avoids an early overflow."""
    root = exp(mul(absolute(x), 0.5))
    return add(mul(mul(root, 0.5), root), div(0.5, square(root)))


def _asinh(x: Value) -> Value:
    a = absolute(x)
    moderate = log1p(add(a, div(square(a), add(sqrt(add(square(a), 1)), 1))))
    return mul(elementwise("Sign", x), select(less(a, 1e9), moderate, add(log(a), math.log(2))))


def _acosh(x: Value) -> Value:
    moderate = log1p(add(sub(x, 1), mul(sqrt(sub(x, 1)), sqrt(add(x, 1)))))
    return select(less(x, 1e9), moderate, add(log(x), math.log(2)))


def _other_leg(x: Value) -> Value:
    return sqrt(mul(sub(1, x), add(x, 1)))


def _remainder(a: Value, b: Value) -> Value:
    """The remainder that has the dividend's sign."""
    size = elementwise("FloorMod", absolute(a), absolute(b))
    return select(less(a, 0), neg(size), size)


def rounds_apart(a: Value, b: Value, remainder: Value) -> Value:
    """Where rounding a / b towards zero is not rounding down: the signs differ, and something remains."""
    differ = elementwise("NotEqual", less(a, 0), less(b, 0))
    return elementwise("LogicalAnd", differ, elementwise("NotEqual", remainder, 0))


def _zero_where(unless: Value, x: Value) -> Value:
    return select(equal(unless, 0), 0, x)


def filled(x: Value, number: int) -> Value:
    return ops.emit("Fill", [ops.shape_of(x), ops.const(number, x.dtype)], x.dtype, x.inferred_shape)


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "Acos": lambda x: elementwise("Atan2", _other_leg(x), x),
    "Acosh": _acosh,
    "Asin": lambda x: elementwise("Atan2", x, _other_leg(x)),
    "Asinh": _asinh,
    "Atan": lambda x: elementwise("Atan2", x, 1),
    "Atanh": lambda x: mul(sub(log1p(x), log1p(neg(x))), 0.5),
    "ClipByValue": lambda x, low, high: maximum(minimum(x, high), low),
    "Cosh": _cosh,
    "DivNoNan": lambda a, b: _zero_where(b, div(a, b)),
    "Erf": _erf,
    "Erfc": _erfc,
    "Expm1": _expm1,
    "IsFinite": lambda x: less(absolute(x), math.inf),
    "IsInf": lambda x: equal(absolute(x), math.inf),
    "IsNan": lambda x: elementwise("NotEqual", x, x),
    "Log1p": _log1p,
    "Mod": _remainder,
    "MulNoNan": lambda a, b: _zero_where(b, mul(a, b)),
    "OnesLike": lambda x: filled(x, 1),
    "Reciprocal": lambda x: div(1, x),
    "ReluGrad": lambda gradient, x: select(less(0, x), gradient, 0),
    "Rint": partial(elementwise, "Round"),
    "Rsqrt": lambda x: div(1, sqrt(x)),
    "Selu": lambda x: mul(select(less(0, x), x, mul(expm1(x), 1.6732632423543772)), 1.0507009873554805),
    "SigmoidGrad": lambda y, gradient: mul(mul(gradient, y), sub(1, y)),
    "Sinh": _sinh,
    "Softplus": lambda x: add(elementwise("Relu", x), log1p(exp(neg(absolute(x))))),
    "Softsign": lambda x: div(x, add(absolute(x), 1)),
    "Tan": lambda x: div(elementwise("Sin", x), elementwise("Cos", x)),
    "TanhGrad": lambda y, gradient: mul(gradient, sub(1, square(y))),
    "TruncateMod": _remainder,
    "Xdivy": lambda x, y: _zero_where(x, div(x, y)),
    "Xlog1py": lambda x, y: _zero_where(x, mul(x, log1p(y))),
    "Xlogy": lambda x, y: _zero_where(x, mul(x, log(y))),
    "ZerosLike": lambda x: filled(x, 0),
    # These are right for floats alone. A format divides integers in its own way, before it asks here.
    "Div": div,
    "FloorDiv": lambda a, b: floor(div(a, b)),
    "TruncateDiv": lambda a, b: mul(elementwise("Sign", div(a, b)), floor(absolute(div(a, b)))),
}
