"""Exact 32-bit integers: wasm divides and negates them as float32, and the cpu backend multiplies in float64."""

from collections.abc import Callable

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.decompositions.elementwise import rounds_apart
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import either_order, rewrite
from coldchain.targets.tfjs.rewrites.guards import guard, raw
from coldchain.targets.tfjs.rewrites.indexing import part_of, take

EXACT_FACTOR = 2**22  # times any int32, this fits float64's 53 bits
PLACES = np.array([1, 16, 256, 4096], np.float32)
ARITHMETIC = ("AddV2", "Sub", "Mul", "FloorDiv", "FloorMod", "Maximum", "Minimum", "Prod")
MOVEMENT = ("Reshape", "Slice", "StridedSlice", "Pack", "Unpack", "ConcatV2", "Cast")


@guard("Mul", dtype="int32")
def multiply(node: Node) -> Value | None:
    """a b = a low + (a high) 2^16, where b = high 2^16 + low and |low| <= 2^15"""
    a, b = node.inputs
    if _is_exact_factor(a) or _is_exact_factor(b) or is_a_size(node.output):
        return None
    low = _signed_half(b)
    high = raw(ops.elementwise("FloorDiv", ops.sub(b, low), 2**16))
    return ops.add(raw(ops.mul(a, low)), ops.mul(raw(ops.mul(a, high)), 2**16))


@guard("FloorDiv", dtype="int32")
def floor_divide(node: Node) -> Value | None:
    """a // b = q - (q b - (a - a mod b)) / b for a rough quotient q. The second division is small, so it is exact."""
    if is_a_size(node.output):
        return None
    a, b = node.inputs
    rough = raw(ops.elementwise("FloorDiv", a, b))
    excess = ops.sub(raw(ops.mul(rough, b)), ops.sub(a, ops.elementwise("FloorMod", a, b)))
    return ops.sub(rough, raw(ops.elementwise("FloorDiv", excess, b)))


@guard("Mod", "TruncateMod", dtype="int32")
def truncated_remainder(node: Node) -> Value:
    """The floored remainder, less b where the signs differ."""
    a, b = node.inputs
    floored = ops.elementwise("FloorMod", a, b)
    return ops.select(rounds_apart(a, b, floored), ops.sub(floored, b), floored)


@guard("Div", "TruncateDiv", dtype="int32")
def truncated_quotient(node: Node) -> Value:
    a, b = node.inputs
    return ops.elementwise("FloorDiv", ops.sub(a, ops.elementwise("TruncateMod", a, b)), b)


@guard("Pow", dtype="int32")
def power(node: Node) -> Value | None:
    """a^n = (a a)^(n // 2) a^(n mod 2)"""
    a, exponent = node.inputs[0], constants.scalar(node.inputs[1])
    if exponent is None or exponent < 0 or a.shape != node.output.shape:
        return None
    if exponent < 2:
        return a if exponent else ops.elementwise("OnesLike", a)
    even = ops.elementwise("Pow", ops.mul(a, a), int(exponent) // 2)
    return ops.mul(even, a) if exponent % 2 else even


@guard("Prod", dtype="int32")
def product_by_halves(node: Node) -> Value | None:
    """Each half of an axis times the other, until one entry is left."""
    x, listed = node.inputs[0], constants.integers(node.inputs[1])
    axes = [axis % x.rank for axis in listed or ()]
    if listed is None or is_a_size(node.output) or not all(x.shape[axis] for axis in axes):
        return None
    for axis in axes:
        while (size := x.shape[axis] or 0) > 1:
            half = size // 2
            low, high, odd = part_of(x, axis, 0, half), part_of(x, axis, half, half), part_of(x, axis, size - 1, 1)
            x = ops.concat([ops.mul(low, high), *[odd] * (size % 2)], axis)
    return ops.reduce("Sum", x, axes, node.attrs.get("keep_dims", False))


@guard("Mean", dtype="int32")
def mean(node: Node) -> Value:
    total = ops.emit("Sum", node.inputs, "int32", node.output.inferred_shape, **node.attrs)
    count = ops.elementwise("FloorDiv", *(ops.emit("Size", [x], "int32", ()) for x in (node.inputs[0], total)))
    return ops.elementwise("TruncateDiv", total, count)


SIMPLE: dict[str, Callable[..., Value]] = {
    "Neg": lambda x: ops.sub(0, x),
    "Abs": lambda x: ops.elementwise("Maximum", x, ops.sub(0, x)),
    "Square": lambda x: ops.mul(x, x),
    "SquaredDifference": lambda a, b: ops.elementwise("Square", ops.sub(a, b)),
    "Invert": lambda x: ops.sub(-1, x),
    "BitwiseOr": lambda a, b: ops.sub(ops.add(a, b), ops.elementwise("BitwiseAnd", a, b)),
    "BitwiseXor": lambda a, b: ops.sub(ops.add(a, b), ops.mul(ops.elementwise("BitwiseAnd", a, b), 2)),
}


@rewrite(*SIMPLE)
def in_exact_ops(node: Node) -> Value | None:
    return SIMPLE[node.op](*node.inputs) if node.output.dtype == "int32" else None


@rewrite("BitwiseAnd")
def bitwise_and(node: Node) -> Value:
    """TF.js lists this op, but cannot run it in a graph. Each 16-bit half is exact as float32."""
    for x, mask in either_order(node):
        low_bits = int(constants.scalar(mask) or 0) + 1
        if 1 < low_bits < 2**31 and low_bits.bit_count() == 1 and x.shape == node.output.shape:
            return ops.elementwise("FloorMod", x, low_bits)
    lows = [ops.elementwise("FloorMod", x, 2**16) for x in node.inputs]
    highs = [raw(ops.elementwise("FloorDiv", ops.sub(x, low), 2**16)) for x, low in zip(node.inputs, lows, strict=True)]
    return ops.add(_and_of_halves(*lows), ops.mul(_signed_half(_and_of_halves(*highs)), 2**16))


def _and_of_halves(a: Value, b: Value) -> Value:
    """Looks up each pair of hexadecimal digits."""

    def digits(half: Value) -> Value:
        column = ops.apply("ExpandDims", ops.cast(half, "float32"), ops.scalar(half.rank))
        shifted = ops.elementwise("Floor", ops.div(column, PLACES))
        return ops.sub(shifted, ops.mul(ops.elementwise("Floor", ops.div(shifted, 16.0)), 16.0))

    pairs = ops.cast(ops.add(ops.mul(digits(a), 16.0), digits(b)), "int32")
    found = take(ops.const(np.arange(256) >> 4 & np.arange(256), "float32"), pairs, 0)
    return ops.cast(ops.reduce("Sum", ops.mul(found, PLACES), [found.rank - 1]), "int32")


def _signed_half(x: Value) -> Value:
    """The low 16 bits, from -2^15 up. Small numbers stay small, which keeps them exact on WebGL."""
    return ops.sub(ops.elementwise("FloorMod", ops.add(x, 2**15), 2**16), 2**15)


def _is_exact_factor(value: Value) -> bool:
    array = constants.literal(value)
    sizes = [] if array is None else [abs(int(number)) for number in array.flat]
    return array is not None and all(size <= EXACT_FACTOR or size.bit_count() == 1 for size in sizes)


def is_a_size(value: Value) -> bool:
    """Whether it is worked out from tensors' shapes alone. Such numbers are small."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if value.op in ("Shape", "Size") or value in seen:
            continue
        if value.op not in (*ARITHMETIC, *MOVEMENT) and not (value.op == "Const" and _is_exact_factor(value)):
            return False
        seen.add(value)
        pending += value.node.inputs
    return True


REWRITES = [
    *(multiply, floor_divide, truncated_remainder, truncated_quotient, power, product_by_halves, mean),
    *(in_exact_ops, bitwise_and),
]
