"""wasm shifts every angle into [0, 2π) before it takes a sine, which loses very small angles and very large ones."""

import math
from functools import cache

import numpy as np

from coldchain.graph import bounds, ops, rewriting
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.ops import add, elementwise, mul, select
from coldchain.store.arrays import Array

SMALL = 0.03  # below this, two terms of the series give a sine to float32's precision
LARGE = 2.0**34  # up to this, wasm's own reduction, in float64, is good to 1e-6
WHOLE_BITS = 26  # a float32 over 2^(e - 26) is a whole number that fits int32, also where e is off by one
EXPONENTS = range(33, 129)
TURN_BITS = 256


def guard(model: Model) -> None:
    for graph in model.graphs():
        rules = rewriting.sparing_constants([_helping(bounds.Analysis(graph))])
        rewriting.sweep(graph, rules)  # once, as the new forms hold the same ops


def _helping(found: bounds.Analysis) -> rewriting.Rewrite:
    @rewriting.rewrite("Sin", "Cos")
    def helped(node: Node) -> Value | None:
        (x,) = node.inputs
        result = elementwise(node.op, x if found[x].magnitude <= LARGE else _reduced(x))
        if node.op == "Cos":
            return result
        series = mul(x, add(mul(elementwise("Square", x), -1 / 6), 1))
        return select(elementwise("Less", elementwise("Abs", x), SMALL), series, result)

    return helped


def _reduced(x: Value) -> Value:
    """Payne and Hanek's reduction: x = m 2^k turns by m frac(2^k / 2π), whose whole turns int32 drops by wrapping."""
    size = elementwise("Abs", x)
    is_large = elementwise("LogicalAnd", elementwise("Greater", size, LARGE), elementwise("Less", size, math.inf))
    large = select(is_large, x, LARGE)
    exponent = ops.cast(mul(elementwise("Log", elementwise("Abs", large)), 1 / math.log(2)), "int32")
    row = ops.sub(exponent, EXPONENTS[0])
    scale, whole, fraction = (ops.gather(ops.const(column), row) for column in _turns())
    multiple = mul(large, scale)
    turned = add(ops.cast(mul(ops.cast(multiple, "int32"), whole), "float32"), mul(multiple, fraction))
    return select(is_large, mul(turned, 2 * math.pi / 2**32), x)


@cache
def _turns() -> tuple[Array, Array, Array]:
    """For each exponent: 2^-k, and frac(2^k / 2π) 2^32 as a whole number and a fraction."""
    per_radian = (1 << 2 * TURN_BITS) // (32 * _arctan_of_inverse(5) - 8 * _arctan_of_inverse(239))  # Machin's formula
    shifts = [exponent - WHOLE_BITS for exponent in EXPONENTS]
    words = np.array([((per_radian << shift) >> (TURN_BITS - 64)) % 2**64 for shift in shifts], np.uint64)
    scales = np.array([2.0**-shift for shift in shifts], np.float32)
    return scales, (words >> 32).astype(np.int32), (words % 2**32 / 2**32).astype(np.float32)


def _arctan_of_inverse(n: int) -> int:
    """With TURN_BITS bits after the point."""
    return sum(int((-1) ** k) * ((1 << TURN_BITS) // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(TURN_BITS // 4))
