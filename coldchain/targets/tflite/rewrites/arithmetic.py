"""Elementwise ops that LiteRT lacks, or whose kernels lose a NaN or an infinity."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import add, div, elementwise, mul, select, sub
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.rewrites import at_run_time, builtin, instead, shape_of

LARGEST = float(np.finfo(np.float32).max)

absolute, exp, log, log1p, expm1, sqrt, square, neg, tanh, floor = (
    partial(elementwise, op) for op in ("Abs", "Exp", "Log", "Log1p", "Expm1", "Sqrt", "Square", "Neg", "Tanh", "Floor")
)
less, equal, maximum, minimum = (partial(elementwise, op) for op in ("Less", "Equal", "Maximum", "Minimum"))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    *rest, second, top = coefficients
    return reduce(lambda total, coefficient: add(mul(total, x), coefficient), rest[::-1], add(mul(x, top), second))


def _erfc(x: Value) -> Value:
    """erfc(z) = t exp(P(t) - z²) with t = 1 / (1 + z / 2), to 1.2e-7 for z >= 0 (Numerical Recipes, 6.2)."""
    t = div(1, add(mul(absolute(x), 0.5), 1))
    low = (-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806)
    high = (0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277)
    tail = mul(t, builtin("EXP", sub(_polynomial(t, (*low, *high)), square(x))))
    return select(less(x, 0), sub(2, tail), tail)


def _erf(x: Value) -> Value:
    """Taylor's series near zero, where 1 - erfc(x) would cancel."""
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    return select(less(absolute(x), 0.5), mul(x, _polynomial(square(x), series)), sub(1, _erfc(x)))


def _log1p(x: Value) -> Value:
    """log(1 + x) = 2 atanh(x / (2 + x)), by its series near zero, where XNNPACK's log has few right digits."""
    s = div(x, add(x, 2))
    return select(
        less(absolute(x), 0.4), mul(s, _polynomial(square(s), [2 / n for n in range(1, 14, 2)])), log(add(x, 1))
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


def _bitwise_and(a: Value, b: Value) -> Value:
    """a + b = (a ^ b) + 2 (a & b). Halving each term first keeps the top bit."""
    for x, mask in ((a, b), (b, a)):
        low_bits = int(constants.scalar(mask) or -1)
        if 0 < low_bits < np.iinfo(a.dtype).max and not low_bits & (low_bits + 1) and mask.shape == ():
            return elementwise("FloorMod", x, low_bits + 1)
    half_a, half_b, half_xor = (elementwise("RightShift", x, 1) for x in (a, b, elementwise("BitwiseXor", a, b)))
    both_odd = mul(sub(a, add(half_a, half_a)), sub(b, add(half_b, half_b)))
    return sub(add(add(half_a, half_b), both_odd), half_xor)


def _left_shift(x: Value, count: Value) -> Value:
    bits = np.iinfo(x.dtype).bits
    powers = ops.const(np.ones((), x.dtype) << np.arange(bits, dtype=x.dtype))
    return mul(x, ops.gather(powers, minimum(maximum(ops.cast(count, "int32"), 0), bits - 1)))


def _zero_where(unless: Value, x: Value) -> Value:
    return select(equal(unless, 0), 0, x)


def _filled(x: Value, number: int) -> Value:
    return ops.emit("Fill", [shape_of(x), ops.const(number, x.dtype)], x.dtype, x.inferred_shape)


EXPANSIONS: dict[str, Callable[..., Value]] = {
    "Acos": lambda x: elementwise("Atan2", _other_leg(x), x),
    "Acosh": _acosh,
    "Asin": lambda x: elementwise("Atan2", x, _other_leg(x)),
    "Asinh": _asinh,
    "Atan": lambda x: elementwise("Atan2", x, 1),
    "Atanh": lambda x: mul(sub(log1p(x), log1p(neg(x))), 0.5),
    "BitwiseAnd": _bitwise_and,
    "BitwiseOr": lambda a, b: add(elementwise("BitwiseXor", a, b), _bitwise_and(a, b)),
    "ClipByValue": lambda x, low, high: maximum(minimum(x, high), low),
    "Cosh": _cosh,
    "DivNoNan": lambda a, b: _zero_where(b, div(a, b)),
    "Erf": _erf,
    "Erfc": _erfc,
    "Expm1": _expm1,
    "Invert": lambda x: elementwise("BitwiseXor", x, ~np.zeros((), x.dtype)),
    "IsFinite": lambda x: less(absolute(x), math.inf),
    "IsInf": lambda x: equal(absolute(x), math.inf),
    "IsNan": lambda x: elementwise("NotEqual", x, x),
    "LeftShift": _left_shift,
    "Log1p": _log1p,
    "Mod": _remainder,
    "MulNoNan": lambda a, b: _zero_where(b, mul(a, b)),
    "OnesLike": lambda x: _filled(x, 1),
    "Reciprocal": lambda x: div(1, x),
    "ReluGrad": lambda gradient, x: select(less(0, x), gradient, 0),
    "Rsqrt": lambda x: div(1, sqrt(x)),  # XNNPACK's own gives NaN at zero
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
    "ZerosLike": lambda x: _filled(x, 0),
    # XNNPACK gives exp(NaN) = 0, and about 88 for the log of infinity or NaN. The second terms restore these.
    "Exp": lambda x: builtin("MAXIMUM", builtin("EXP", x), builtin("MINIMUM", 0, x)),
    "Log": lambda x: add(builtin("LOG", x), sub(x, builtin("MINIMUM", LARGEST, x))),
}

FOR_INTEGERS: dict[str, Callable[..., Value]] = {
    "Relu": lambda x: maximum(x, 0),
    "Relu6": lambda x: minimum(maximum(x, 0), 6),
    "Square": lambda x: mul(x, x),
    **dict.fromkeys(("Ceil", "Floor", "Round"), lambda x: x),
}
FOR_INT64: dict[str, Callable[..., Value]] = {
    "Abs": lambda x: maximum(x, neg(x)),
    "Sign": lambda x: minimum(maximum(x, -1), 1),
}
FOR_FLOATS: dict[str, Callable[..., Value]] = {
    "FloorDiv": lambda a, b: floor(div(a, b)),  # the kernel stops at a zero divisor
    "TruncateDiv": lambda a, b: mul(elementwise("Sign", div(a, b)), floor(absolute(div(a, b)))),
}


@at_run_time(*EXPANSIONS, *FOR_INTEGERS, *FOR_INT64, *FOR_FLOATS)
def expand(node: Node) -> Value | None:
    dtype = node.inputs[0].dtype
    tables = [EXPANSIONS, FOR_INTEGERS if "int" in dtype else FOR_FLOATS, FOR_INT64 if dtype == "int64" else {}]
    return next((table[node.op](*node.inputs) for table in tables if node.op in table), None)


@at_run_time("Maximum", "Minimum")
def extremum_keeps_nan(node: Node) -> Value | None:
    """On x86 these kernels drop a NaN in their first operand: put a constant there, or add the NaN back."""
    if "float" not in node.output.dtype:
        return None
    first, second = sorted(node.inputs, key=lambda operand: not _has_no_nan(operand))
    result = builtin(node.op.upper(), first, second)
    return result if _has_no_nan(first) else add(result, _nan_or_zero(absolute(first)))


@at_run_time("Max", "Min")
def reduction_keeps_nan(node: Node) -> Value | None:
    """These kernels skip NaNs too, but a sum of magnitudes is NaN exactly where there is one."""
    if "float" not in node.output.dtype:
        return None
    x, axes = node.inputs
    keep = node.attrs.get("keep_dims", False)
    (result,) = instead(node, f"REDUCE_{node.op.upper()}", [x, axes], keepDims=keep)
    (total,) = instead(node, "SUM", [absolute(x), axes], keepDims=keep)
    return add(result, _nan_or_zero(total))


@at_run_time("Atan2")
def broadcast_for_atan2(node: Node) -> Replacement:
    """Its kernel does not broadcast. Multiplying by ones does, and keeps the sign of a zero."""
    a, b = node.inputs
    if a.fixed_shape is not None and a.fixed_shape == b.fixed_shape:
        return None
    return instead(node, "ATAN2", [mul(a, _filled(b, 1)), mul(b, _filled(a, 1))])


def _has_no_nan(value: Value) -> bool:
    array = constants.literal(value)
    return array is not None and not np.isnan(array).any()


def _nan_or_zero(magnitude: Value) -> Value:
    return builtin("MINIMUM", 0, magnitude)


REWRITES = [expand, extremum_keeps_nan, reduction_keeps_nan, broadcast_for_atan2]
