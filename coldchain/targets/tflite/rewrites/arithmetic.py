"""Elementwise ops whose kernels in LiteRT lack a type, or lose a NaN or an infinity."""

from collections.abc import Callable

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.bounds import LARGEST_FLOAT
from coldchain.graph.decompositions.elementwise import ELEMENTWISE, absolute, filled, maximum, minimum
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import add, elementwise, mul, rebuilt, sub
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.rewrites import at_run_time, builtin
from coldchain.targets.tflite.rewrites.translating import RENAMED, WITH_OPTIONS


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


BITWISE: dict[str, Callable[..., Value]] = {
    "BitwiseAnd": _bitwise_and,
    "BitwiseOr": lambda a, b: add(elementwise("BitwiseXor", a, b), _bitwise_and(a, b)),
    "Invert": lambda x: elementwise("BitwiseXor", x, ~np.zeros((), x.dtype)),
    "LeftShift": _left_shift,
}
FOR_INTEGERS: dict[str, Callable[..., Value]] = {
    "Relu": lambda x: maximum(x, 0),
    "Relu6": lambda x: minimum(maximum(x, 0), 6),
    "Square": lambda x: mul(x, x),
    **dict.fromkeys(("Ceil", "Floor", "Round"), lambda x: x),
}
FOR_FLOATS: dict[str, Callable[..., Value]] = {
    "FloorDiv": ELEMENTWISE["FloorDiv"],  # the kernel stops at a zero divisor
    "TruncateDiv": ELEMENTWISE["TruncateDiv"],
    # XNNPACK gives exp(NaN) = 0, and about 88 for the log of infinity or NaN. The second terms restore these.
    "Exp": lambda x: builtin("tfl.MAXIMUM", builtin("tfl.EXP", x), builtin("tfl.MINIMUM", 0, x)),
    "Log": lambda x: add(builtin("tfl.LOG", x), sub(x, builtin("tfl.MINIMUM", LARGEST_FLOAT, x))),
    "Rsqrt": ELEMENTWISE["Rsqrt"],  # XNNPACK's own gives NaN at zero
}


@at_run_time(*BITWISE, *FOR_INTEGERS, *FOR_FLOATS)
def expand(node: Node) -> Value | None:
    dtype = node.inputs[0].dtype
    tables = [BITWISE, FOR_INTEGERS if "int" in dtype else FOR_FLOATS]
    return next((table[node.op](*node.inputs) for table in tables if node.op in table), None)


@at_run_time("Maximum", "Minimum")
def extremum_keeps_nan(node: Node) -> Value | None:
    """On x86 these kernels drop a NaN in their first operand: put a constant there, or add the NaN back."""
    if "float" not in node.output.dtype:
        return None
    first, second = sorted(node.inputs, key=lambda operand: not constants.has_no_nan(operand))
    result = builtin(RENAMED[node.op], first, second)
    return result if constants.has_no_nan(first) else add(result, _nan_or_zero(absolute(first)))


@at_run_time("Max", "Min")
def reduction_keeps_nan(node: Node) -> Value | None:
    """These kernels skip NaNs too, but a sum of magnitudes is NaN exactly where there is one."""
    if "float" not in node.output.dtype:
        return None
    x, axes = node.inputs
    op, options = WITH_OPTIONS[node.op]
    (result,) = rebuilt(node, [x, axes], op=op, **options(node)).outputs
    (total,) = rebuilt(node, [absolute(x), axes], op="tfl.SUM", **options(node)).outputs
    return add(result, _nan_or_zero(total))


@at_run_time("Atan2")
def broadcast_for_atan2(node: Node) -> Replacement:
    """Its kernel does not broadcast. Multiplying by ones does, and keeps the sign of a zero."""
    a, b = node.inputs
    if a.fixed_shape is not None and a.fixed_shape == b.fixed_shape:
        return None
    return rebuilt(node, [mul(a, filled(b, 1)), mul(b, filled(a, 1))], op="tfl.ATAN2").outputs


def _nan_or_zero(magnitude: Value) -> Value:
    return builtin("tfl.MINIMUM", 0, magnitude)


REWRITES = [expand, extremum_keeps_nan, reduction_keeps_nan, broadcast_for_atan2]
