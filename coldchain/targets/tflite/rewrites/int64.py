"""Exact int64 arithmetic, from the few kernels that LiteRT has for it: sums, products, remainders and comparisons."""

from collections.abc import Callable
from functools import partial

from coldchain.graph import constants, ops
from coldchain.graph.decompositions.elementwise import rounds_apart
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import add, cast, elementwise, mul, sub
from coldchain.targets.tflite.rewrites import at_run_time

ROUGH_STEPS = 3  # each settles 19 of a quotient's 63 bits
UNDERSHOOT = 1 - 2.0**-20  # keeps a rough quotient inside int64


def _floor_divide(a: Value, b: Value) -> Value:
    """Long division, with each digit estimated in float32. What is left is so small a multiple of b that it rounds."""
    divisor, rest = cast(b, "float32"), a
    quotient = ops.const(0, "int64")
    for _ in range(ROUGH_STEPS):
        digit = cast(mul(ops.div(cast(rest, "float32"), divisor), UNDERSHOOT), "int64")
        quotient, rest = add(quotient, digit), sub(rest, mul(digit, b))
    multiple = sub(cast(rest, "float32"), cast(elementwise("FloorMod", rest, b), "float32"))
    return add(quotient, cast(elementwise("Round", ops.div(multiple, divisor)), "int64"))


def _rounds_up(a: Value, b: Value) -> Value:
    """1 where rounding a / b towards zero is not rounding down."""
    return cast(rounds_apart(a, b, elementwise("FloorMod", a, b)), "int64")


def _truncated_quotient(a: Value, b: Value) -> Value:
    return add(_floor_divide(a, b), _rounds_up(a, b))


def _truncated_remainder(a: Value, b: Value) -> Value:
    return sub(elementwise("FloorMod", a, b), mul(_rounds_up(a, b), b))


def _on_words(op: str, *operands: Value) -> Value:
    """A bitwise op, on each half of the bits."""
    words = elementwise(op, *(ops.emit("Bitcast", [x], "int32", (*x.shape, 2)) for x in operands))
    return ops.emit("Bitcast", [words], "int64", words.shape[:-1])


def _bitwise_and(a: Value, b: Value) -> Value:
    for x, mask in ((a, b), (b, a)):
        modulus = (constants.integers(mask) or [0])[0] + 1
        if mask.shape == () and 1 < modulus < 2**63 and modulus.bit_count() == 1:
            return elementwise("FloorMod", x, modulus)
    return _on_words("BitwiseAnd", a, b)


def _shift_right(x: Value, count: Value) -> Value:
    """In two steps, as 2^63 is no int64."""
    first = elementwise("Minimum", count, 62)
    for step in (first, elementwise("Minimum", sub(count, first), 1)):
        x = _floor_divide(x, elementwise("LeftShift", ops.const(1, "int64"), step))
    return x


EXPANSIONS: dict[str, Callable[..., Value]] = {
    "Abs": lambda x: elementwise("Maximum", x, elementwise("Neg", x)),
    "BitwiseAnd": _bitwise_and,
    "BitwiseOr": partial(_on_words, "BitwiseOr"),
    "BitwiseXor": partial(_on_words, "BitwiseXor"),
    "Div": _truncated_quotient,
    "FloorDiv": _floor_divide,
    "Invert": lambda x: sub(-1, x),
    "Mod": _truncated_remainder,
    "RightShift": _shift_right,
    "Sign": lambda x: elementwise("Minimum", elementwise("Maximum", x, -1), 1),
    "SquaredDifference": lambda a, b: elementwise("Square", sub(a, b)),
    "TruncateDiv": _truncated_quotient,
    "TruncateMod": _truncated_remainder,
}


@at_run_time(*EXPANSIONS)
def expand(node: Node) -> Value | None:
    return EXPANSIONS[node.op](*node.inputs) if node.inputs[0].dtype == "int64" else None


@at_run_time("Pow")
def power(node: Node) -> Value | None:
    """a^n = (a a)^(n // 2) a^(n mod 2), for as many bits as n may have."""
    base, exponent = node.inputs
    if base.dtype != "int64":
        return None
    result = ops.const(1, "int64")
    for bit in range(max(constants.integers(exponent) or [2**63 - 1]).bit_length() or 1):
        is_set = elementwise("NotEqual", elementwise("BitwiseAnd", exponent, 1 << bit), 0)
        result, base = ops.select(is_set, mul(result, base), result), mul(base, base)
    return result


@at_run_time("ArgMax", "ArgMin")
def position_of_extreme(node: Node) -> Value | None:
    """argmax(x) = argmax(x == max(x))"""
    x, axes = node.inputs[0], constants.integers(node.inputs[1])
    if x.dtype != "int64" or not axes:
        return None
    hits = elementwise("Equal", x, ops.reduce(node.op.removeprefix("Arg"), x, [axes[0] % x.rank], keep_dims=True))
    return ops.emit("ArgMax", [cast(hits, "int32"), node.inputs[1]], node.output.dtype, node.output.inferred_shape)


@at_run_time("UnsortedSegmentSum")
def segment_sum(node: Node) -> Value | None:
    """A scatter into one more row, which takes what a negative id drops."""
    x, ids, count = node.inputs
    if x.dtype != "int64":
        return None
    ids, count, rest = cast(ids, "int32"), ops.reshape(cast(count, "int32"), []), ops.sizes(x)[ids.rank :]
    rows = ops.reshape(ops.select(elementwise("Less", ids, 0), count, ids), [*ops.sizes(ids), 1])
    total = ops.emit("ScatterNd", [rows, x, ops.vector([add(count, 1), *rest])], "int64", (None, *x.shape[ids.rank :]))
    kept = ops.slice_(total, [0] * total.rank, [count, *rest])
    return ops.reshape(kept, [count if node.output.shape[0] is None else node.output.shape[0], *rest])


REWRITES = [expand, power, position_of_extreme, segment_sum]
