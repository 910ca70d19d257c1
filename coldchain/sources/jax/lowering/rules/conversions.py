"""Casts by value and by bits, and rounding to narrower floats."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import constants, ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering import dtypes
from coldchain.sources.jax.lowering.dtypes import Kind, Lowered, Refusal
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.arithmetic import has_minus, with_sign_of
from coldchain.sources.jax.lowering.rules.base import INT_MIN, Array, in_jax, native, take, traced
from coldchain.sources.jax.lowering.rules.integers import floor_div, floor_mod, wrapped


def _convert(site: Site, x: Value, *, new_dtype: Any, **_: Any) -> Lowered:
    old, new = site.operands[0].dtype, dtypes.kind_of(new_dtype)
    if old == new_dtype:
        return x
    if new is Kind.BOOL:
        return ops.elementwise("NotEqual", x, 0)
    if new is Kind.INTEGER:
        if x.dtype == "float32":
            return traced(site, _truncate, [x], {"dtype": new_dtype})
        x = ops.cast(x, dtypes.held_as(new_dtype))
        if old == np.uint32 and new_dtype == np.int64:
            return ops.elementwise("FloorMod", x, 2**32)
        return x if np.can_cast(old, new_dtype) else wrapped(x, new_dtype)
    if str(new_dtype) in dtypes.NARROW_FLOATS:
        if x.dtype == "float32" and (x.op == "Variable" or constants.is_constant(x)):
            return ops.cast(ops.cast(x, str(new_dtype)), "float32")  # done once, when the weight is written
        return traced(site, _narrow, [x], {"dtype": new_dtype})
    if old == np.uint32:
        high, low = ops.elementwise("FloorDiv", x, 1 << 16), wrapped(x, np.uint16)
        return ops.add(ops.mul(ops.cast(wrapped(high, np.uint16), "float32"), 1 << 16), ops.cast(low, "float32"))
    return ops.cast(x, "float32")


def _truncate(x: Array, *, dtype: Any) -> Array:
    """As in XLA, what is out of range saturates, and NaN becomes 0."""
    info = np.iinfo(dtype)
    largest = np.float32(info.max) if info.bits < 32 else np.nextafter(np.float32(info.max), np.float32(0))
    inside = jnp.clip(jnp.where(jnp.isnan(x), 0, x.astype(np.float32)), np.float32(info.min), largest)
    if dtype == np.uint32:
        inside = jnp.where(inside >= 2.0**31, inside - 2.0**32, inside)
    whole = native("Cast", inside, dtype=np.dtype(dtype))
    return whole if info.bits < 32 else jnp.where(x > largest, np.array(info.max, dtype), whole)


def _round_significand(x: Array, bits: int) -> Array:
    """Veltkamp's splitting, which rounds to nearest even. Large values are scaled down, lest it overflow."""
    scale = jnp.where(abs(x) > 2.0**100, np.float32(2.0**-30), np.float32(1))
    scaled = x * scale
    spread = scaled * np.float32(2.0 ** (23 - bits) + 1)
    return jnp.where(jnp.isfinite(x), (spread - (spread - scaled)) / scale, x)


def _narrow(x: Array, *, dtype: Any) -> Array:
    x, info = x.astype(np.float32), jnp.finfo(dtype)
    rounded = _round_significand(x, info.nmant)
    if dtype == np.float16:
        step = float(info.smallest_subnormal)
        rounded = jnp.where(abs(x) < float(info.tiny), jnp.round(x / step) * step, rounded)
        rounded = jnp.where(abs(rounded) > float(info.max), rounded * np.inf, rounded)
    return rounded


def _reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    if mantissa_bits < 2:
        raise Refusal("it keeps fewer than two bits of the significand")
    if mantissa_bits < 23:
        x = _round_significand(x, mantissa_bits)
    if exponent_bits < 8:
        bias = 2 ** (exponent_bits - 1) - 1
        x = jnp.where(abs(x) >= 2.0 ** (bias + 1), x * np.inf, jnp.where(abs(x) < 2.0 ** (1 - bias), x * 0, x))
    return x


def _powers(info: Any) -> Any:
    """The value of each exponent field. That of 0 is the subnormals' scale, and the last is infinite."""
    exponents = np.maximum(np.arange(2**info.nexp - 1), 1) + info.minexp - 1
    return np.append(2.0**exponents, np.inf).astype(np.float32)


def _float_from_bits(bits: Array, dtype: Any) -> Array:
    info, bits = jnp.finfo(dtype), bits.astype(f"int{bits.dtype.itemsize * 8}").astype(np.int32)
    field = floor_mod(floor_div(bits, 1 << info.nmant), 1 << info.nexp)
    fraction = floor_mod(bits, 1 << info.nmant).astype(np.float32) * 2.0**-info.nmant
    size = (fraction + (field > 0).astype(np.float32)) * take(_powers(info), field)
    return with_sign_of(bits, jnp.where((field == 2**info.nexp - 1) & (fraction > 0), np.nan, size))


def _bits_of_float(x: Array) -> Array:
    """Every NaN comes out as the same quiet one."""
    info, signed = jnp.finfo(x.dtype), f"int{x.dtype.itemsize * 8}"
    x, powers, last = x.astype(np.float32), _powers(info), 2**info.nexp - 1
    size = jnp.where(jnp.isfinite(x), abs(x), 0)
    estimate = jnp.log(jnp.maximum(size, powers[0])) * np.float32(1 / np.log(2)) + (1.5 - info.minexp)
    field = jnp.clip(estimate.astype(np.int32), 1, last - 1)  # right, or one too large
    field = jnp.maximum(field - (size < take(powers, field)).astype(np.int32), 1)
    bits = (field - 1 << info.nmant) + (size / take(powers, field) * 2.0**info.nmant).astype(np.int32)
    bits = jnp.where(jnp.isfinite(x), bits, (last << info.nmant) + (jnp.isnan(x).astype(np.int32) << info.nmant - 1))
    return (bits + has_minus(x).astype(np.int32) * np.int32(max(-(2 ** (info.bits - 1)), INT_MIN))).astype(signed)


def _bitcast(x: Array, *, new_dtype: Any) -> Array:
    old, new = 8 * x.dtype.itemsize, 8 * new_dtype.itemsize
    if x.dtype == new_dtype:
        return x
    if np.float64 in (x.dtype, new_dtype):
        raise Refusal("float64 is computed in 32 bits, so it has other bits; use a 32-bit type")
    if old == 64:
        words = jnp.stack([x.astype(np.int32), floor_div(x, 1 << 32).astype(np.int32)], -1)
        return _bitcast(words, new_dtype=new_dtype).reshape(*x.shape, old // new)
    if new == 64:
        pieces = x if old == 32 else x.reshape(*x.shape[:-1], 2, 32 // old)
        low, high = jnp.unstack(_bitcast(pieces, new_dtype=np.dtype("int32")), axis=-1)
        return high.astype(np.int64) * (1 << 32) + low.astype(np.uint32).astype(np.int64)
    bits = (_bits_of_float(x) if jnp.issubdtype(x.dtype, np.floating) else x).astype(f"uint{old}").astype(np.int32)
    if old > new:  # the last axis holds the pieces, least significant first
        bits = floor_div(bits[..., None], np.array([1 << shift for shift in range(0, old, new)], np.int32))
    elif old < new:
        weights = np.array([1 << shift for shift in range(0, new, old)], np.int32)
        bits = lax.reduce_sum(bits * weights, [bits.ndim - 1])
    if jnp.issubdtype(new_dtype, np.floating):
        return _float_from_bits(bits.astype(f"int{new}"), new_dtype)
    return bits.astype(new_dtype)


RULES: dict[str, Rule] = {
    "bitcast_convert_type": in_jax(_bitcast),
    "convert_element_type": _convert,
    "reduce_precision": in_jax(_reduce_precision),
}
