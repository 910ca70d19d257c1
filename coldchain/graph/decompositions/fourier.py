"""Fourier transforms, as matrix products: neither TF.js on wasm nor TFLite has a general FFT."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.graph.ops import Size, add, elementwise, mul, sub
from coldchain.store.arrays import Array

LONGEST_MATRIX = 64


class Parts(NamedTuple):
    """A complex tensor."""

    real: Value
    imag: Value


Signal = Parts | tuple[Value]
"""A real signal has one part."""


def forward(z: Signal, lengths: Sequence[Size]) -> Parts:
    """Over as many last axes as there are lengths. Of a real signal's last axis, only the first half is kept."""
    spectrum = _along(z, z[0].rank - 1, lengths[-1])
    if len(z) == 1:
        kept = _half(lengths[-1])
        spectrum = Parts(*(ops.slice_(x, [0] * x.rank, [*[-1] * (x.rank - 1), kept]) for x in spectrum))
    return _along_outer(spectrum, lengths)


def inverse(z: Parts, lengths: Sequence[Size], real: bool) -> Signal:
    """conj(forward(conj(z))) / n. For a real result, the missing half of the last axis mirrors the given one."""
    z, last, size = _along_outer(conjugate(z), lengths), z.real.rank - 1, lengths[-1]
    if real:
        index = ops.count(0, size)
        mirror = sub(size, index)
        re, im = (ops.gather(x, elementwise("Minimum", index, mirror), last) for x in z)
        sign = ops.select(elementwise("Less", mirror, index), ops.const(-1, im.dtype), 1)
        z = Parts(re, mul(im, sign))
    z = _along(z, last, size)
    scale = ops.div(1, ops.cast(ops.scalar(ops.product(lengths)), z.real.dtype))
    return (mul(z.real, scale),) if real else Parts(mul(z.real, scale), mul(z.imag, sub(0, scale)))


def conjugate(z: Parts) -> Parts:
    return Parts(z.real, elementwise("Neg", z.imag))


def times(a: Signal, b: Parts, product: Callable[[Value, Value], Value] = mul) -> Parts:
    """Any bilinear function, extended to complex numbers."""
    if len(a) == 1:
        return Parts(product(a[0], b.real), product(a[0], b.imag))
    return Parts(sub(product(a[0], b.real), product(a[1], b.imag)), add(product(a[0], b.imag), product(a[1], b.real)))


def _half(size: Size) -> Size:
    return add(elementwise("FloorDiv", size, 2), 1) if isinstance(size, Value) else size // 2 + 1


def _along_outer(z: Parts, lengths: Sequence[Size]) -> Parts:
    for axis, size in enumerate(lengths[:-1], z.real.rank - len(lengths)):
        z = _along(z, axis, size)
    return z


def _along(z: Signal, axis: int, size: Size) -> Parts:
    order = [*(other for other in range(z[0].rank) if other != axis), axis]
    moved = [ops.transpose(x, order) for x in z]
    outer = ops.sizes(moved[0])[:-1]
    rows = _of_rows(_signal(ops.reshape(x, [ops.product(outer), size]) for x in moved), size)
    return Parts(*(ops.transpose(ops.reshape(x, [*outer, size]), np.argsort(order).tolist()) for x in rows))


def _of_rows(z: Signal, size: Size) -> Parts:
    if isinstance(size, Value) or size <= LONGEST_MATRIX:
        return times(z, _roots(size, size, size, z[0].dtype), ops.matmul)
    rows = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
    if rows == 1:
        return _by_convolution(z, size)
    # Cooley and Tukey: transform the columns, turn each element, and transform the rows.
    columns = size // rows
    down = _of_rows(_flipped(z, rows, columns), rows)
    grid = Parts(*(ops.reshape(x, [-1, columns, rows]) for x in down))
    across = _of_rows(_flipped(times(grid, _roots(columns, rows, size, z[0].dtype)), columns, rows), columns)
    return Parts(*(ops.reshape(x, [-1, size]) for x in _flipped(across, rows, columns)))


def _flipped(z: Signal, rows: int, columns: int) -> Signal:
    """The columns of each grid, as rows."""
    return _signal(ops.reshape(ops.flipped(ops.reshape(x, [-1, rows, columns])), [-1, rows]) for x in z)


def _by_convolution(z: Signal, size: int) -> Parts:
    """Bluestein's algorithm, for a prime length."""
    padded, dtype = 1 << (2 * size).bit_length(), z[0].dtype
    chirp = np.exp(-1j * np.pi * (np.arange(size) ** 2 % (2 * size)) / size)
    response = np.fft.fft(np.concatenate([chirp, np.zeros(padded - 2 * size + 1), chirp[:0:-1]]).conj())
    widths = ops.const([[0, 0], [0, padded - size]], "int32")
    spectrum = forward(Parts(*(ops.apply("Pad", x, widths) for x in times(z, constant(chirp, dtype)))), [padded])
    whole = inverse(times(spectrum, constant(response, dtype)), [padded], real=False)
    return times(_signal(ops.slice_(x, [0, 0], [-1, size]) for x in whole), constant(chirp, dtype))


def _roots(rows: Size, columns: Size, order: Size, dtype: str) -> Parts:
    """exp(-2πi * row * column / order)"""
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(order, int):
        return constant(np.exp(-2j * np.pi * np.outer(np.arange(rows), np.arange(columns)) / order), dtype)
    steps = elementwise("FloorMod", mul(ops.reshape(ops.count(0, rows), [-1, 1]), ops.count(0, columns)), order)
    angle = mul(ops.div(ops.cast(steps, dtype), ops.cast(ops.scalar(order), dtype)), -2 * math.pi)
    return Parts(elementwise("Cos", angle), elementwise("Sin", angle))


def constant(array: Array, dtype: str) -> Parts:
    return Parts(ops.const(array.real, dtype), ops.const(array.imag, dtype))


def _signal(parts: Iterable[Value]) -> Signal:
    real, *rest = parts
    return Parts(real, *rest) if rest else (real,)
