"""Integer arithmetic of every width and sign, exact in int32 or int64."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.arithmetic import WHOLE_COMPARISONS, multiplying
from coldchain.sources.jax.lowering.rules.base import INT_MIN, Array, formula, held, native, take


def wrapped(x: Value, dtype: Any) -> Value:
    """What is left of an int32 in a narrower type."""
    info = np.iinfo(dtype)
    if info.bits >= 32:
        return x
    if info.min == 0:
        return ops.elementwise("FloorMod", x, 1 << info.bits)
    return ops.add(ops.elementwise("FloorMod", ops.sub(x, info.min), 1 << info.bits), info.min)


def ordered(x: Array) -> Array:
    """A signed integer that sorts as this integer or boolean does."""
    return held(x) + np.int32(INT_MIN) if x.dtype == np.uint32 else held(x)


def unordered(x: Array, dtype: Any) -> Array:
    return (x + np.int32(INT_MIN) if dtype == np.uint32 else x).astype(dtype)


def floor_div(x: Array, y: Any) -> Array:
    return native("FloorDiv", x, jnp.asarray(y, held(x).dtype))


def floor_mod(x: Array, y: Any) -> Array:
    return native("FloorMod", x, jnp.asarray(y, held(x).dtype))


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
    x, y = held(a), held(b)
    if a.dtype == np.uint32:
        estimate = 2 * floor_div(_halved(x), lax.max(y, np.int32(1)))  # at most one too small
        estimate = jnp.where(y < 0, 0, estimate)
        quotient = estimate + ((x - estimate * y).astype(np.uint32) >= b).astype(np.int32)
    else:
        divisor = jnp.where((y == 0) | (y == -1), 1, y)
        floored = floor_div(x, divisor)
        quotient = floored + ((floored < 0) & (floor_mod(x, divisor) != 0)).astype(x.dtype)
        quotient = jnp.where(y == -1, -x, quotient)
    return jnp.where(y == 0, -1, quotient).astype(a.dtype)


def _rem(a: Array, b: Array) -> Array:
    """It has the sign of a. As in XLA, a % 0 is a."""
    if a.dtype == np.uint32:
        return a - lax.div(a, b) * b
    x, y = held(a), held(b)
    floored = floor_mod(x, jnp.where((y == 0) | (y == -1), 1, y))
    remainder = jnp.where((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)
    return jnp.where(y == 0, x, remainder).astype(a.dtype)


def _halved(x: Array) -> Array:
    """x >>> 1"""
    return floor_div(x, 2) + (x < 0).astype(np.int32) * np.int32(INT_MIN)


def _width(x: Array) -> int:
    return int(8 * x.dtype.itemsize)


def _power_of_two(exponent: Array, like: Array) -> Array:
    """In the type that holds `like`, where the last two powers wrap to the lowest integer and to 0."""
    dtype = held(like).dtype
    powers = np.array([(1 << shift) % 2**64 for shift in range(8 * dtype.itemsize + 1)], np.uint64)
    return take(powers.astype(dtype), exponent)


def _distance(n: Array) -> Array:
    """A shift by less than nothing or by more than the width shifts everything out."""
    width, n = _width(n), held(n)
    return jnp.where(n < 0, width, jnp.minimum(n, width)).astype(np.int32)


def _shifted_down(x: Array, distance: Array) -> Array:
    """floor(x / 2^distance)"""
    most = np.int32(_width(x) - 2)
    return floor_div(floor_div(x, _power_of_two(lax.min(distance, most), x)), 1 + (distance > most).astype(x.dtype))


def _shift_left(x: Array, n: Array) -> Array:
    return (held(x) * _power_of_two(_distance(n), x)).astype(x.dtype)


def _shift_right_arithmetic(x: Array, n: Array) -> Array:
    return _shifted_down(held(x.astype(f"int{_width(x)}")), _distance(n)).astype(x.dtype)


def _shift_right_logical(x: Array, n: Array) -> Array:
    """A negative integer of w bits stands for x + 2^w, which adds 2^(w - n) to the result."""
    bits, distance = held(x if _width(x) >= 32 else x.astype(f"uint{_width(x)}")), _distance(n)
    carried = (bits < 0).astype(bits.dtype) * _power_of_two(_width(bits) - distance, bits)
    return (_shifted_down(bits, distance) + carried).astype(x.dtype)


def _population_count(x: Array) -> Array:
    ones_in_byte = np.array([byte.bit_count() for byte in range(256)], np.int32)
    words = [x.astype(np.int32), *([floor_div(x, 1 << 32).astype(np.int32)] if _width(x) > 32 else [])]
    shifts = range(0, min(_width(x), 32), 8)
    bytes_ = [floor_mod(floor_div(word, 1 << shift), 256) for word in words for shift in shifts]
    return jnp.asarray(sum(take(ones_in_byte, byte) for byte in bytes_)).astype(x.dtype)


def _leading_zeros(x: Array) -> Array:
    for power in range(_width(x).bit_length() - 1):
        x |= lax.shift_right_logical(x, np.array(1 << power, x.dtype))
    return lax.population_count(~x)


def _high_product(a: Array, b: Array) -> Array:
    """The upper half of the double-width product."""
    width = _width(a)
    if width < 32:
        wide = np.dtype(f"{a.dtype.kind}4")
        return (a.astype(wide) * b.astype(wide) >> width).astype(a.dtype)
    half, mask = width // 2, 2 ** (width // 2) - 1
    (a_high, a_low), (b_high, b_low) = ((x >> half, x & mask) for x in (a, b))
    middle = a_high * b_low + lax.shift_right_logical(a_low * b_low, np.array(half, a.dtype))
    return a_high * b_high + (middle >> half) + (a_low * b_high + (middle & mask) >> half)


INTEGER: dict[str, Rule] = {
    **{name: _in_order(comparison) for name, comparison in WHOLE_COMPARISONS.items()},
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
    "rem": formula(_rem),
    "shift_left": formula(_shift_left),
    "shift_right_arithmetic": formula(_shift_right_arithmetic),
    "shift_right_logical": formula(_shift_right_logical),
    "sign": formula(lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)),
    "square": _wrapping(lambda x: ops.mul(x, x)),
    "sub": _wrapping(ops.sub),
    "xor": lambda site, a, b: _xor(a, b),
}
