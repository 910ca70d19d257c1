"""For integer-only models: forms that have integer kernels. Integers hold no NaN, so none is guarded against."""

import math

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import mul, rebuilt
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.rewrites import at_run_time, builtin, translating

UNGUARDED = {"Exp": "tfl.EXP", "Maximum": "tfl.MAXIMUM", "Minimum": "tfl.MINIMUM", "Rsqrt": "tfl.RSQRT"}
GELU_SLOPE = 1.773  # the least largest error: 0.014, which is about half of a typical step of int8


@at_run_time(*UNGUARDED, "Max", "Min")
def unguarded(node: Node) -> Replacement:
    if node.output.dtype != "float32":
        return None
    if node.op in UNGUARDED:
        return rebuilt(node, node.inputs, op=UNGUARDED[node.op]).outputs
    return translating.translate.apply(node) if node.inputs[1].dtype == "int32" else None


@at_run_time("Square", "SquaredDifference", "Neg", "Sqrt")
def as_product(node: Node) -> Value | None:
    x = node.inputs[0]
    if x.dtype != "float32":
        return None
    if node.op == "SquaredDifference":
        x = ops.sub(*node.inputs)
    return mul(x, -1 if node.op == "Neg" else builtin("tfl.RSQRT", x) if node.op == "Sqrt" else x)


@at_run_time("RealDiv", "Div")
def without_division(node: Node) -> Value | None:
    """x / c = x (1 / c), x / sqrt(v) = x rsqrt(v), and x / v = x rsqrt(v)² where v cannot be negative."""
    x, divisor = node.inputs
    if x.dtype != "float32":
        return None
    if constants.is_constant(divisor):
        return mul(x, ops.div(1, divisor))
    if divisor.op == "Sqrt":
        return mul(x, builtin("tfl.RSQRT", divisor.node.inputs[0]))
    if not _is_never_negative(divisor):
        return None
    root = builtin("tfl.RSQRT", divisor)
    return mul(x, mul(root, root))


@at_run_time("SelectV2")
def without_nans(node: Node) -> Value | None:
    """select(any(x != x), a, b) = b, as in argmax. The NaN that stands for a row out of range goes too."""
    condition, if_true, if_false = node.inputs
    fill = constants.literal(if_false)
    is_nan = fill is not None and if_false.dtype == "float32" and fill.size == 1 and math.isnan(fill.flat[0])
    chosen = if_true if is_nan else if_false if _is_nan_test(condition) else None
    return ops.broadcast_to(chosen, node.output.fixed_shape) if chosen and node.output.fixed_shape else None


@at_run_time("SelectV2")
def elu(node: Node) -> Value | None:
    """select(x > 0, x, expm1(select(x > 0, 0, x))) = elu(x)"""
    condition, x, tail = node.inputs
    if condition.op != "Greater" or tail.op != "Expm1" or condition.node.inputs[0] is not x:
        return None
    safe = tail.node.inputs[0]
    safe = safe.node.inputs[2] if safe.op == "SelectV2" and safe.node.inputs[0] is condition else safe
    return builtin("tfl.ELU", x) if safe is x and constants.scalar(condition.node.inputs[1]) == 0 else None


@at_run_time("Cast")
def pixels_as_floats(node: Node) -> Value | None:
    x = node.inputs[0]
    is_widened = x.op == "Cast" and (x.node.inputs[0].dtype, x.dtype) == ("uint8", "int32")
    return ops.cast(x.node.inputs[0], "float32") if is_widened and node.output.dtype == "float32" else None


@at_run_time("AvgPool")
def whole_pool_as_mean(node: Node) -> Value | None:
    """A pool's results keep its operand's steps, which are far too coarse for averages. A mean has its own."""
    x = node.inputs[0]
    is_whole = tuple(node.attrs["ksize"][1:3]) == x.shape[1:3] and node.attrs["padding"] == "VALID"
    return ops.reduce("Mean", x, [1, 2], keep_dims=True) if is_whole else None


@at_run_time("tfl.GELU")
def gelu_by_logistic(node: Node) -> Value:
    """Neither TFLite Micro nor an NPU has GELU."""
    x = node.inputs[0]
    return mul(x, builtin("tfl.LOGISTIC", mul(x, GELU_SLOPE)))


def _is_nan_test(x: Value) -> bool:
    if x.op == "NotEqual" and x.node.inputs[0] is x.node.inputs[1]:
        return True
    is_above_zero = x.op == "Greater" and constants.scalar(x.node.inputs[1]) == 0
    return x.op == "IsNan" or (
        (is_above_zero or x.op in ("Any", "Cast", "Max", "Reshape")) and _is_nan_test(x.node.inputs[0])
    )


def _is_never_negative(x: Value) -> bool:
    if (array := constants.literal(x)) is not None:
        return bool((array >= 0).all())
    if x.op in ("Abs", "Exp", "Relu", "Relu6", "Sigmoid", "Softmax", "Sqrt", "Square"):
        return True
    if x.op in ("AddV2", "Maximum"):
        return (all if x.op == "AddV2" else any)(map(_is_never_negative, x.node.inputs))
    return x.op in ("Max", "Mean", "Reshape", "Sum") and _is_never_negative(x.node.inputs[0])


PATTERNS = [without_nans, elu, pixels_as_floats, whole_pool_as_mean, without_division]
"""These look at their operands, so they come before any is rewritten."""
REWRITES = [without_division, as_product, unguarded]
