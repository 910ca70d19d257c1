"""Complex arithmetic, on real and imaginary parts."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.graph import ops
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.base import Array, formula, in_jax
from coldchain.sources.jax.lowering.rules.products import complex_product

LINEAR = ("add", "add_any", "cumsum", "neg", "reduce_sum", "reduce_window_sum", "sub")
"""These work on each part by itself."""


def _complex(site: Site, *parts: Any) -> Any:
    shape = site.result.shape
    pairs = zip(parts, site.operands, strict=True)
    return tuple(part if aval.shape == shape else ops.broadcast_to(part, site.sizes(shape)) for part, aval in pairs)


def _part(index: int) -> Rule:
    return lambda site, z: z[index]


def _convert(x: Array, *, new_dtype: Any, **_: Any) -> Array:
    if new_dtype == np.bool_:
        return (x.real != 0) | (x.imag != 0)
    if not jnp.issubdtype(new_dtype, np.complexfloating):
        return x.real.astype(new_dtype)
    real = jnp.real(x).astype(np.finfo(new_dtype).dtype)
    return lax.complex(real, jnp.imag(x).astype(real.dtype))


def _abs(z: Array) -> Array:
    """Scaled, so that the squares neither overflow nor vanish."""
    larger = jnp.maximum(abs(z.real), abs(z.imag))
    scale = jnp.where((larger == 0) | (larger == np.inf), 1, larger)
    return scale * jnp.sqrt(lax.square(z.real / scale) + lax.square(z.imag / scale))


def _scaled(z: Array, divisor: Array) -> Array:
    return lax.complex(z.real / divisor, z.imag / divisor)


def _div(a: Array, b: Array) -> Array:
    size = abs(b)
    return _scaled(a * _scaled(b, size).conj(), size)


def _polar(size: Array, angle: Array) -> Array:
    return lax.complex(size * jnp.cos(angle), jnp.where(angle == 0, 0, size * jnp.sin(angle)))


def _angle(z: Array) -> Array:
    return lax.atan2(z.imag, z.real)


def _expm1(z: Array) -> Array:
    real = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * lax.square(jnp.sin(z.imag / 2))
    return lax.complex(real, jnp.exp(z.real) * jnp.sin(z.imag))


def _log1p(z: Array) -> Array:
    return lax.complex(jnp.log1p(z.real * (z.real + 2) + z.imag * z.imag) / 2, _angle(z + 1))


def _pow(z: Array, w: Array) -> Array:
    w = w.astype(z.dtype)
    return jnp.where(w == 0, 1, jnp.where(z == 0, 0, jnp.exp(w * jnp.log(z))))


def _sin(z: Array) -> Array:
    return lax.complex(jnp.sin(z.real) * jnp.cosh(z.imag), jnp.cos(z.real) * jnp.sinh(z.imag))


def _cos(z: Array) -> Array:
    return lax.complex(jnp.cos(z.real) * jnp.cosh(z.imag), -jnp.sin(z.real) * jnp.sinh(z.imag))


def _tanh(z: Array) -> Array:
    real, imaginary = jnp.tanh(z.real), jnp.tan(z.imag)
    return lax.complex(real, imaginary) / lax.complex(jnp.ones_like(real), real * imaginary)


COMPLEX: dict[str, Rule] = {
    "abs": formula(_abs),
    "complex": _complex,
    "conj": formula(lambda z: lax.complex(jnp.real(z), -jnp.imag(z))),
    "convert_element_type": in_jax(_convert),
    "cos": formula(_cos),
    "cosh": formula(lambda z: jnp.cos(1j * z)),
    "div": formula(_div),
    "eq": formula(lambda a, b: (a.real == b.real) & (a.imag == b.imag)),
    "exp": formula(lambda z: _polar(jnp.exp(z.real), z.imag)),
    "expm1": formula(_expm1),
    "imag": _part(1),
    "log": formula(lambda z: lax.complex(jnp.log(abs(z)), _angle(z))),
    "log1p": formula(_log1p),
    "logistic": formula(lambda z: 1 / (1 + jnp.exp(-z))),
    "mul": formula(lambda a, b: complex_product(lax.mul, a, b)),
    "ne": formula(lambda a, b: (a.real != b.real) | (a.imag != b.imag)),
    "pow": formula(_pow),
    "real": _part(0),
    "rsqrt": formula(lambda z: 1 / jnp.sqrt(z)),
    "sign": formula(lambda z: _scaled(z, jnp.where(z == 0, 1, abs(z)))),
    "sin": formula(_sin),
    "sinh": formula(lambda z: -1j * jnp.sin(1j * z)),
    "sqrt": formula(lambda z: _polar(jnp.sqrt(abs(z)), _angle(z) / 2)),
    "square": formula(lambda z: z * z),
    "tan": formula(lambda z: -1j * jnp.tanh(1j * z)),
    "tanh": formula(_tanh),
}
