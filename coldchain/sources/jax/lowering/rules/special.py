"""Transcendental and special functions, from the few that the runtimes have."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.interpreter import Rule
from coldchain.sources.jax.lowering.rules.arithmetic import horner, with_sign_of
from coldchain.sources.jax.lowering.rules.base import Array, formula, op

LOG_2 = math.log(2)
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)  # B2, B4, ...
SHIFT = 8  # the asymptotic series below are exact in float32 from here on

# Giles, "Approximating the erfinv function", highest power first.
ERF_INV_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
ERF_INV_TAIL = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def _half_exp(x: Array) -> Array:
    """exp(x) / 2, also where exp(x) overflows."""
    root = jnp.exp(x / 2)
    return root / 2 * root


def _sinh(x: Array) -> Array:
    return jnp.where(abs(x) < 1, (jnp.expm1(x) - jnp.expm1(-x)) / 2, _half_exp(x) - _half_exp(-x))


def _asinh(x: Array) -> Array:
    size = abs(x)
    moderate = jnp.log1p(size + size * size / (1 + jnp.sqrt(1 + size * size)))
    return with_sign_of(x, jnp.where(size > 1e9, jnp.log(size) + LOG_2, moderate))


def _acosh(x: Array) -> Array:
    return jnp.where(x > 1e9, jnp.log(x) + LOG_2, jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1)))


def _cosine_of_asin(x: Array) -> Array:
    return jnp.sqrt((1 - x) * (1 + x))


def _sinpi(x: Array) -> Array:
    whole = jnp.round(x)
    return jnp.sin(np.pi * (x - whole)) * (1 - 2 * abs(whole - 2 * jnp.round(whole / 2)))


def _cospi(x: Array) -> Array:
    return _sinpi(0.5 - abs(x - 2 * jnp.round(x / 2)))


def _erf_inv(x: Array) -> Array:
    w = -jnp.log((1 - x) * (1 + x))
    ratio = jnp.where(w < 5, horner(w - 2.5, ERF_INV_CENTRE), horner(jnp.sqrt(w) - 3, ERF_INV_TAIL))
    return x * jnp.where(abs(x) == 1, np.inf, ratio)


def _lgamma(x: Array) -> Array:
    """Stirling's series after Γ(z + 1) = z Γ(z), and the reflection formula below 0."""
    z = jnp.where(x < 0, 1 - x, x)
    small = z < SHIFT
    w = jnp.where(small, z + SHIFT, z)
    series = horner(1 / (w * w), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI[:3], 1)][::-1]) / w
    # The factors that the shift adds are divided by w each, so that little is left to cancel.
    shifted = jnp.log(z) + jnp.log(math.prod((z + k) / w for k in range(1, SHIFT)) / w)
    logarithms = (z - 0.5) * jnp.log(w) - jnp.where(small, shifted, 0)
    value = logarithms - w + (math.log(2 * math.pi) / 2 + series)
    value = jnp.where((z == 1) | (z == 2), 0, value)
    value = jnp.where(x < 0, math.log(math.pi) - jnp.log(abs(_sinpi(x))) - value, value)
    return jnp.where((x == np.inf) | ((x <= 0) & (x == jnp.floor(x))), np.inf, value)


def _digamma(x: Array) -> Array:
    z = jnp.where(x < 0, 1 - x, x)
    w = z + SHIFT
    series = horner(1 / (w * w), [b / (2 * k) for k, b in enumerate(BERNOULLI[:3], 1)][::-1]) / (w * w)
    value = jnp.log(w) - 0.5 / w - series - sum(1 / (z + k) for k in range(SHIFT))
    value = jnp.where(x < 0, value - np.pi * _cospi(x) / _sinpi(x), value)
    return jnp.where((x <= 0) & (x == jnp.floor(x)), np.nan, value)


def _zeta(s: Array, q: Array) -> Array:
    """Hurwitz's, by Euler-Maclaurin summation."""
    w = q + SHIFT
    tail, factor = w / (s - 1) + 0.5, s / w
    for k, bernoulli in enumerate(BERNOULLI, 1):
        tail += bernoulli / math.factorial(2 * k) * factor
        factor *= (s + 2 * k - 1) * (s + 2 * k) / (w * w)
    value = sum((q + k) ** -s for k in range(SHIFT)) + w**-s * tail
    at_pole = jnp.where(s % 2 == 0, np.inf, np.nan)
    value = jnp.where((q <= 0) & (q == jnp.floor(q)), at_pole, value)
    return jnp.where(s == 1, np.inf, jnp.where(s < 1, np.nan, value))


def _polygamma(n: Array, x: Array) -> Array:
    value = (2 * (n % 2) - 1) * jnp.exp(lax.lgamma(n + 1)) * lax.zeta(n + 1, x)
    return jnp.where(n == 0, lax.digamma(x), jnp.where((n < 0) | (n != jnp.floor(n)), np.nan, value))


def _scaled_bessel(order: int, x: Array) -> Array:
    """exp(-|x|) I(x): the power series near zero, and Hankel's expansion beyond."""
    size = abs(x)
    near = horner(x * x / 64, [16**k / math.factorial(k) / math.factorial(k + order) for k in range(20)][::-1])
    hankel = [math.prod(((2 * j - 1) ** 2 - 4 * order**2) / (8 * j) for j in range(1, k + 1)) for k in range(8)]
    far = horner(1 / size, hankel[::-1]) * lax.rsqrt(size) / math.sqrt(2 * np.pi)
    value = jnp.where(size < 10, near * jnp.exp(-size) * (size / 2) ** order, far)
    return with_sign_of(x, value) if order else value


def _as_jax_defines(function: Callable[..., Array]) -> Rule:
    return formula(lambda *operands: function(*jnp.broadcast_arrays(*operands), dtype=operands[0].dtype))


FLOAT: dict[str, Rule] = {
    "acos": formula(lambda x: lax.atan2(_cosine_of_asin(x), x)),
    "acosh": formula(_acosh),
    "acospi": formula(lambda x: lax.acos(x) / np.pi),
    "asin": formula(lambda x: lax.atan2(x, _cosine_of_asin(x))),
    "asinh": formula(_asinh),
    "asinpi": formula(lambda x: lax.asin(x) / np.pi),
    "atan": formula(lambda x: lax.atan2(x, jnp.ones_like(x))),
    "atan2": op("Atan2"),
    "atan2pi": formula(lambda y, x: lax.atan2(y, x) / np.pi),
    "atanh": formula(lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2),
    "atanpi": formula(lambda x: lax.atan(x) / np.pi),
    "bessel_i0e": formula(lambda x: _scaled_bessel(0, x)),
    "bessel_i1e": formula(lambda x: _scaled_bessel(1, x)),
    "cbrt": formula(lambda x: with_sign_of(x, abs(x) ** (1 / 3))),
    "cos": op("Cos"),
    "cosh": formula(lambda x: _half_exp(x) + _half_exp(-x)),
    "cospi": formula(_cospi),
    "digamma": formula(_digamma),
    "erf": op("Erf"),
    "erf_inv": formula(_erf_inv),
    "erfc": op("Erfc"),
    "exp": op("Exp"),
    "exp2": formula(lambda x: 2.0**x),
    "exp2m1": formula(lambda x: jnp.expm1(x * LOG_2)),
    "expm1": op("Expm1"),
    "igamma": _as_jax_defines(compat.igamma),
    "igamma_grad_a": _as_jax_defines(compat.igamma_grad_a),
    "igammac": _as_jax_defines(compat.igammac),
    "lgamma": formula(_lgamma),
    "log": op("Log"),
    "log1p": op("Log1p"),
    "log2": formula(lambda x: jnp.log(x) / LOG_2),
    "log2p1": formula(lambda x: jnp.log1p(x) / LOG_2),
    "logistic": op("Sigmoid"),
    "polygamma": formula(_polygamma),
    "regularized_incomplete_beta": _as_jax_defines(compat.incomplete_beta),
    "sin": op("Sin"),
    "sinh": formula(_sinh),
    "sinpi": formula(_sinpi),
    "tan": formula(lambda x: jnp.sin(x) / jnp.cos(x)),
    "tanh": op("Tanh"),
    "tanpi": formula(lambda x: _sinpi(x) / _cospi(x)),
    "zeta": formula(_zeta),
}
