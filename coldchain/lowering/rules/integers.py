"""Integer arithmetic of every width and sign, exact in int32."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.lowering.dtypes import Refusal
from coldchain.lowering.interpreter import Rule, Site
from coldchain.lowering.rules.arithmetic import COMPARISONS, multiplying
from coldchain.lowering.rules.base import INT_MIN, Array, formula, native, take

POWERS_OF_TWO = np.array([1 << shift for shift in range(33)]).astype(np.int32)  # ends with INT_MIN and 0


def wrapped(x: Value, dtype: Any) -> Value:
    """What is left of an int32 in a narrower type."""
    info = np.iinfo(dtype)
    if info.bits >= 32:
        return x
    if info.min == 0:
        return ops.elementwise("FloorMod", x, 1 << info.bits)
    return ops.add(ops.elementwise("FloorMod", ops.sub(x, info.min), 1 << info.bits), info.min)


def ordered(x: Array) -> Array:
    """An int32 that sorts as this integer or boolean does."""
    return x.astype(np.int32) + np.int32(INT_MIN) if x.dtype == np.uint32 else x.astype(np.int32)


def unordered(x: Array, dtype: Any) -> Array:
    return (x + np.int32(INT_MIN) if dtype == np.uint32 else x).astype(dtype)


def floor_div(x: Array, y: Any) -> Array:
    return native("FloorDiv", x, jnp.asarray(y, np.int32))


def floor_mod(x: Array, y: Any) -> Array:
    return native("FloorMod", x, jnp.asarray(y, np.int32))


def _wrapping(build: Callable[..., Value]) -> Rule:
    return lambda site, *operands, **_: wrapped(build(*operands), site.result.dtype)


def _in_order(name: str) -> Rule:
    def rule(site: Site, *operands: Value) -> Value:
        if site.operands[0].dtype != np.uint32:
            return ops.elementwise(name, *operands)
        result = ops.elementwise(name, *(ops.add(x, INT_MIN) for x in operands))
        return result if result.dtype == "bool" else ops.add(result, INT_MIN)

    return rule


def _and(a: Value, b: Value) -> Value:
    return ops.elementwise("BitwiseAnd", a, b)


def _or(a: Value, b: Value) -> Value:
    return ops.sub(ops.add(a, b), _and(a, b))


def _xor(a: Value, b: Value) -> Value:
    return ops.sub(ops.add(a, b), ops.mul(_and(a, b), 2))


def _div(a: Array, b: Array) -> Array:
    """Rounds towards zero. As in XLA, a / 0 has every bit set, and INT_MIN / -1 wraps."""
    x, y = a.astype(np.int32), b.astype(np.int32)
    if a.dtype == np.uint32:
        estimate = 2 * floor_div(_halved(x), lax.max(y, np.int32(1)))  # at most one too small
        estimate = jnp.where(y < 0, 0, estimate)
        quotient = estimate + ((x - estimate * y).astype(np.uint32) >= b).astype(np.int32)
    else:
        divisor = jnp.where((y == 0) | (y == -1), 1, y)
        floored = floor_div(x, divisor)
        quotient = floored + ((floored < 0) & (floored * divisor != x)).astype(np.int32)
        quotient = jnp.where(y == -1, -x, quotient)
    return jnp.where(y == 0, -1, quotient).astype(a.dtype)


def _halved(x: Array) -> Array:
    """x >>> 1"""
    return floor_div(x, 2) + (x < 0).astype(np.int32) * np.int32(INT_MIN)


def _width(x: Array) -> int:
    if x.dtype.itemsize > 4:
        raise Refusal("the runtimes have no 64-bit integers to hold these bits; use a 32-bit type")
    return int(8 * x.dtype.itemsize)


def _distance(n: Array) -> Array:
    """A shift by less than nothing or by more than the width shifts everything out."""
    width, n = _width(n), n.astype(np.int32)
    return jnp.where(n < 0, width, lax.min(n, np.int32(width)))


def _shifted_down(x: Array, distance: Array) -> Array:
    """floor(x / 2^distance)"""
    divided = floor_div(x, take(POWERS_OF_TWO, lax.min(distance, np.int32(30))))
    return floor_div(divided, jnp.where(distance > 30, 2, 1))


def _shift_left(x: Array, n: Array) -> Array:
    return (x.astype(np.int32) * take(POWERS_OF_TWO, _distance(n))).astype(x.dtype)


def _shift_right_arithmetic(x: Array, n: Array) -> Array:
    return _shifted_down(x.astype(f"int{_width(x)}").astype(np.int32), _distance(n)).astype(x.dtype)


def _shift_right_logical(x: Array, n: Array) -> Array:
    """A negative int32 stands for x + 2^32, which adds 2^(32 - n) to the result."""
    bits, distance = x.astype(f"uint{_width(x)}").astype(np.int32), _distance(n)
    carried = (bits < 0).astype(np.int32) * take(POWERS_OF_TWO, 32 - distance)
    return (_shifted_down(bits, distance) + carried).astype(x.dtype)


def _population_count(x: Array) -> Array:
    ones_in_byte = np.array([byte.bit_count() for byte in range(256)], np.int32)
    bytes_ = [floor_mod(floor_div(x.astype(np.int32), 1 << shift), 256) for shift in range(0, _width(x), 8)]
    return jnp.asarray(sum(take(ones_in_byte, byte) for byte in bytes_)).astype(x.dtype)


def _leading_zeros(x: Array) -> Array:
    for shift in (1, 2, 4, 8, 16):
        x |= lax.shift_right_logical(x, np.array(shift, x.dtype))
    return lax.population_count(~x)


def _high_product(a: Array, b: Array) -> Array:
    """The upper half of the double-width product."""
    width = _width(a)
    if width < 32:
        wide = np.dtype(f"{a.dtype.kind}4")
        return (a.astype(wide) * b.astype(wide) >> width).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = a_high * b_low + lax.shift_right_logical(a_low * b_low, np.array(16, a.dtype))
    return a_high * b_high + (middle >> 16) + (a_low * b_high + (middle & 0xFFFF) >> 16)


INTEGER: dict[str, Rule] = {
    **{name: _in_order(comparison) for name, comparison in COMPARISONS.items()},
    "abs": formula(lambda x: lax.max(x, -x)),
    "add": _wrapping(ops.add),
    "add_any": _wrapping(ops.add),
    "and": lambda site, a, b: _and(a, b),
    "clz": formula(_leading_zeros),
    "div": formula(_div),
    "max": _in_order("Maximum"),
    "min": _in_order("Minimum"),
    "mul": multiplying(_wrapping(ops.mul)),
    "mulhi": formula(_high_product),
    "neg": _wrapping(lambda x: ops.sub(0, x)),
    "not": _wrapping(lambda x: ops.sub(-1, x)),
    "or": lambda site, a, b: _or(a, b),
    "population_count": formula(_population_count),
    "rem": formula(lambda a, b: a - lax.div(a, b) * b),
    "shift_left": formula(_shift_left),
    "shift_right_arithmetic": formula(_shift_right_arithmetic),
    "shift_right_logical": formula(_shift_right_logical),
    "sign": formula(lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)),
    "square": _wrapping(lambda x: ops.mul(x, x)),
    "sub": _wrapping(ops.sub),
    "xor": lambda site, a, b: _xor(a, b),
}
