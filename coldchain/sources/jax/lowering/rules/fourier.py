"""Fourier transforms, as matrix products: neither TF.js on wasm nor TFLite has a general FFT."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.interpreter import Rule
from coldchain.sources.jax.lowering.rules.base import Array, Shape, arange, in_jax, int32, is_dynamic, take
from coldchain.sources.jax.lowering.rules.integers import floor_mod

LONGEST_MATRIX = 64


def _fft(x: Array, *, fft_type: lax.FftType, fft_lengths: Shape) -> Array:
    *outer, last = range(x.ndim - len(fft_lengths), x.ndim)
    size, inverse = fft_lengths[-1], fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    x = x.conj() if inverse else x  # the inverse of x is conj(transform(conj(x))) / n
    if fft_type == lax.FftType.RFFT:
        x = lax.slice_in_dim(_transform(x), 0, size // 2 + 1, axis=last)
    for axis in outer:
        x = jnp.moveaxis(_transform(jnp.moveaxis(x, axis, -1)), -1, axis)
    if fft_type == lax.FftType.IRFFT:  # the missing half mirrors the given one
        index = arange(size)
        whole = take(x, lax.min(index, int32(size) - index), last)
        x = _transform(jnp.where(2 * index > int32(size), whole.conj(), whole)).real
    elif fft_type != lax.FftType.RFFT:
        x = _transform(x)
    return x.conj() * (1 / jnp.asarray(math.prod(fft_lengths), np.float32)) if inverse else x


def _transform(x: Array) -> Array:
    """Along the last axis."""
    size = x.shape[-1]
    if is_dynamic(size) or size <= LONGEST_MATRIX:
        matrix = _roots(size, size, size)
        return x @ matrix if jnp.iscomplexobj(x) else lax.complex(x @ matrix.real, x @ matrix.imag)
    rows = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
    if rows == 1:
        return _by_convolution(x)
    # Cooley and Tukey: transform the columns, turn each element, and transform the rows.
    grid = x.reshape(x.size // size, rows, size // rows)
    turned = _transform(grid.mT).mT * _roots(rows, size // rows, size)
    return _transform(turned).mT.reshape(x.shape)


def _by_convolution(x: Array) -> Array:
    """Bluestein's algorithm, for a prime length."""
    size = x.shape[-1]
    padded = 1 << (2 * size).bit_length()
    chirp = np.exp(-1j * np.pi * (np.arange(size) ** 2 % (2 * size)) / size)
    response = np.fft.fft(np.concatenate([chirp, np.zeros(padded - 2 * size + 1), chirp[:0:-1]]).conj())
    spectrum = jnp.fft.fft(x * chirp.astype(np.complex64), padded) * response.astype(np.complex64)
    return jnp.fft.ifft(spectrum)[..., :size] * chirp.astype(np.complex64)


def _roots(rows: compat.Dimension, columns: compat.Dimension, order: compat.Dimension) -> Any:
    """exp(-2πi * row * column / order)"""
    if not is_dynamic(order):
        return np.exp(-2j * np.pi * np.outer(np.arange(rows), np.arange(columns)) / order).astype(np.complex64)
    turns = floor_mod(arange(rows)[:, None] * arange(columns), int32(order)) / int32(order)
    return lax.complex(jnp.cos(2 * np.pi * turns), -jnp.sin(2 * np.pi * turns))


COMPLEX: dict[str, Rule] = {"fft": in_jax(_fft)}
