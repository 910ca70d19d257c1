"""Arithmetic at the edges of each type: overflow, signs, ties, infinities and NaNs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from lowering.comparing import RUNTIMES, Suite, ints

INF, NAN = np.inf, np.nan
AWKWARD = np.float32([[1, INF, NAN, -INF, 1, NAN], [-INF] * 6, [0, -0.0, 0, -1, INF, INF], [3, -2, 3, -2, -0.0, 0]])
MAGNITUDES = np.float32([0, 1e-30, 3e-6, 0.3, 0.5, 0.999, 1, 1.5, 2.5, 7.7, 30.25, 88.9, 3e9, 1e30, INF, NAN])
SIGNED = np.concatenate([MAGNITUDES, -MAGNITUDES])
MODERATE = np.float32([-7.3, -2.5, -0.6, 0.01, 0.4, 0.93, 1.7, 3, 9.5, 12, 41])


def integer_arithmetic(dtype):
    """Every pair of some extreme values. They enter and leave as int32, which every runtime takes."""
    info = np.iinfo(dtype)
    values = np.array([info.min, info.min + 1, info.max // 3, info.max - 1, info.max, 0, 1, 2, 7, 31, -1, -2, -7])

    def function(a, b):
        a, b = a.astype(dtype), b.astype(dtype)
        binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, jnp.floor_divide, jnp.mod, lax.max, lax.lt]
        binary += [lax.bitwise_xor, lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical]
        binary += [lax.bitwise_or] if info.bits == 32 else []  # XLA crashes on this for narrower types
        unary = [lax.neg, jnp.abs, jnp.sign, lax.bitwise_not, lax.clz, jnp.sort, jnp.cumsum]
        results = [f(a, b) for f in binary] + [f(a) for f in unary]
        return [y.astype(np.int32) for y in results], a.astype(np.float32), a.min().astype(np.int32)

    return function, *(x.ravel().astype(np.int32) for x in np.meshgrid(values, values))


def halfway_cases():
    """Floats at, just below and just above the ties of both 16-bit types, and at their limits."""
    rng = np.random.default_rng(0)
    bits = rng.standard_normal(200, np.float32).view(np.uint32)
    ties = np.concatenate([bits & 0xFFFF0000 | 0x8000, bits & 0xFFFFE000 | 0x1000])
    limits = np.float32([65504, 65519, 65520, 6e-5, 2.0**-25, 3 * 2.0**-25, 3.39e38, 3.4e38])
    return np.concatenate([np.concatenate([ties, ties - 1, ties + 1]).view(np.float32), limits, SIGNED])


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


def through(dtype):
    return lambda x: x.astype(dtype).astype(np.float32)


EXACT = {
    **{dtype: integer_arithmetic(dtype) for dtype in ("int32", "uint32", "int16", "uint8")},
    "saturating_casts": (lambda x: [x.astype(t).astype(np.int32) for t in ("int32", "uint32", "uint8", bool)], SIGNED),
    "narrow_floats": (each(through(jnp.bfloat16), through(np.float16)), halfway_cases()),
    "float_bits": (lambda x: x.view(np.int32), SIGNED[~np.isnan(SIGNED)]),
    "bits_as_float": (lambda x: x.view(np.float32), SIGNED.view(np.int32)),
    "bytes": (
        lambda x: (x.view(np.int8).astype(np.int32), x.view(np.uint16)[::-1].view(np.int32)),
        ints(-2, 2**30 + 77),
    ),
    "rounding": (each(lax.round, jnp.round, jnp.trunc, jnp.sign, jnp.isfinite), SIGNED),
    "positions": (each(lambda x: x.argmax(1), lambda x: x.argmin(1), lambda x: jax.nn.relu(x[3]).argmin()), AWKWARD),
    "extremes": (each(lambda x: x.max(1), lambda x: x.min(0), lambda x: jnp.maximum(x, x[::-1])), AWKWARD),
    "sorted": (each(jnp.sort, jnp.argsort, lambda x: lax.top_k(x, 4), lambda x: jnp.lexsort(x[::-1])), AWKWARD),
    "booleans": (
        lambda x: each(jnp.any, jnp.cumsum, jnp.sort, lambda m: jnp.pad(m ^ m[::-1], 1) @ jnp.pad(m, 1).T)(x > 0),
        AWKWARD,
    ),
}
APPROXIMATE = {
    "inverses": (each(jnp.arcsin, jnp.arccos, jnp.arctan, jnp.arcsinh, jnp.arccosh, jnp.arctanh, jnp.cbrt), SIGNED),
    "hyperbolic": (each(jnp.sinh, jnp.cosh, jnp.expm1, jnp.log1p, lax.erf_inv), SIGNED),
    "gammas": (
        each(lax.lgamma, lax.digamma, lambda x: lax.polygamma(2.0, abs(x)), lax.bessel_i0e, lax.bessel_i1e),
        MODERATE,
    ),
    "incomplete": (lambda x: (lax.igamma(abs(x), abs(x[::-1])), lax.zeta(1 + abs(x) / 9, abs(x[::-1]))), MODERATE),
    "remainders": (each(lambda x: jnp.fmod(x, x[::-1]), lambda x: x % -1.5, lambda x: x // 0.7, jnp.tan), MODERATE),
    "exponents": (each(jnp.frexp, jnp.exp2, lambda x: jnp.log2(abs(x)), lambda x: x**-3, jnp.signbit), MODERATE),
}
SUITES = {
    name: suite for suite in (Suite(EXACT, tolerance=0), Suite(APPROXIMATE, tolerance=5e-5)) for name in suite.cases
}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", SUITES)
def test_matches_jax(name, runtime):
    SUITES[name].check(name, runtime)
