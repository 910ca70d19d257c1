"""The types that a weight can be stored in, and rounding to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coldchain.quantization import compensating
from coldchain.quantization.compensating import Feedback
from coldchain.store.arrays import Array, in_rows

SENTINEL = 1e4
"""From this magnitude on, a number is taken for a mask or a padding value. BERT's masks are -1e4."""
CHUNK = 2**17  # numbers that are rounded at a time, so that they stay in the processor's cache
SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)  # runtimes flush anything smaller to zero
FLOAT16_ERROR = 2.1e-4  # the root mean square of rounding to 11 bits
BLOCK_SHARES = tuple(np.linspace(0.82, 1.06, 9))  # of a block's range, that are tried as its 4-bit scale
CHANNEL_SHARES = tuple(np.geomspace(0.3, 1, 10))


@dataclass(frozen=True)
class Storage:
    """One way in which a format can hold a weight."""

    dtype: str  # float16; int8 or int4, symmetric and by channel; uint8 or uint16, over the tensor's range
    axes: tuple[int, ...] = ()  # of the channels
    spread: float = 2.0**24  # the widest ratio of two scales, so that a dead channel's is sane too
    block: int = 0  # at 4 bits: this many numbers along the other axis share a float16 scale
    scale_bytes: int = 4
    rounds_inputs: bool = False  # the runtime rounds what a layer multiplies to 8 bits

    @property
    def bits(self) -> int:
        return int(self.dtype.lstrip("floatuin"))

    @property
    def by_channel(self) -> bool:
        return self.dtype.startswith("int")

    def size(self, shape: Sequence[int]) -> int:
        scales = math.prod(shape) // self.block if self.block else math.prod(shape[axis] for axis in self.axes)
        return math.prod(shape) * self.bits // 8 + scales * self.scale_bytes

    def holds(self, largest: float, all_finite: float) -> bool:
        """Whether it suits a tensor of this `extent`. One sentinel would flatten its whole channel."""
        half = np.finfo(np.float16)
        if self.dtype == "float16":
            return not largest or float(half.smallest_normal) <= largest <= float(half.max)
        return bool(all_finite) and largest < SENTINEL and (not self.block or 1e-3 < largest < 1e2)


FLOAT16 = Storage("float16")


@dataclass(frozen=True)
class Quantized:
    """Stands for `(codes - zero) * scales`. The scales are float32, one for each channel or each of its blocks."""

    codes: Array
    scales: Array
    error: float
    zero: int = 0
    method: str = "nearest"

    def widened(self) -> Array:
        blocks = self.scales.shape[-1] if self.scales.ndim else 1
        scales = self.scales.repeat(self.codes.shape[-1] // blocks, -1) if blocks > 1 else self.scales
        array: Array = (self.codes.astype(np.float32) - self.zero) * scales
        return array


@dataclass(frozen=True)
class Layout:
    """A weight as a matrix of [channel, tap and input]."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    window: tuple[int, ...] = ()

    @property
    def order(self) -> list[int]:
        first = [*self.axes, *self.window]
        return [*first, *(axis for axis in range(len(self.shape)) if axis not in first)]

    def matrix(self, array: Array) -> Array:
        return array.transpose(self.order).reshape(math.prod(self.shape[axis] for axis in self.axes), -1)

    def tensor(self, matrix: Array) -> Array:
        return matrix.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


def extent(array: Array) -> Array:
    """The largest finite magnitude, and whether all are finite."""
    largest = max(array.max(initial=0), -array.min(initial=0))
    finite = math.isfinite(largest)
    return np.array([largest if finite else np.abs(array[np.isfinite(array)]).max(initial=0), finite], np.float64)


def whole(array: Array, storage: Storage) -> Quantized:
    """As float16, or as unsigned integers over the tensor's range. Zero stays zero."""
    if storage.dtype == "float16":
        return Quantized(array.astype(np.float16, order="C"), np.ones((), np.float32), FLOAT16_ERROR)
    top, low = int(np.iinfo(storage.dtype).max), float(array.min(initial=0))
    scale = np.float32(max((float(array.max(initial=0)) - low) / top, SMALLEST_SCALE))
    zero = round(-low / float(scale))
    steps = array / scale + zero
    codes = np.clip(np.rint(steps), 0, top).astype(storage.dtype, order="C")
    steps -= codes
    return Quantized(codes, np.asarray(scale), float(scale) * math.sqrt(_squared(steps) / (_squared(array) or 1)), zero)


def by_channel(
    matrix: Array,
    layout: Layout,
    storage: Storage,
    least: Array | None = None,
    powers: Array | None = None,
    feedback: Sequence[Feedback] | None = None,
) -> Quantized:
    """As signed integers. No scale is smaller than `least`, and without feedback zero stays zero.

    The error is relative. Given the inputs' mean squares, `powers`, it is the root mean square of a result's.
    """
    top, taps = 2 ** (storage.bits - 1) - 1, math.prod(layout.shape[axis] for axis in layout.window)
    peaks = np.maximum(matrix.max(1), -matrix.min(1)) / top
    floors = np.full_like(peaks, max(float(peaks.max()) / storage.spread, SMALLEST_SCALE))
    floors = floors if least is None else np.maximum(floors, least.ravel(), dtype=np.float32)
    costs = np.ones(matrix.shape[1], np.float32) if powers is None else powers
    codes, squared_error = np.empty(matrix.shape, np.int8), 0.0
    scales = np.empty((len(matrix), matrix.shape[1] // storage.block if storage.block else 1), np.float32)
    count = (768 if storage.block else 4096) if feedback else max(1, CHUNK // matrix.shape[1])
    for at in (slice(start, start + count) for start in range(0, len(matrix), count)):
        rows = matrix[at] if feedback else in_rows(matrix[at])
        if not (feedback and storage.block):
            scales[at] = np.maximum(_scales(rows, peaks[at], costs, storage), floors[at, None] * (not storage.block))
        if feedback:
            squared_error += _compensated(rows, feedback, storage, codes[at], scales[at])
            continue
        steps = (rows.reshape(*scales[at].shape, -1) / scales[at][..., None]).reshape(len(rows), taps, -1)
        rounded = np.clip(_cancelling(steps), -top - (top == 7), top)
        codes[at] = rounded.reshape(rows.shape)
        errors = (steps - rounded).reshape(*scales[at].shape, -1) * scales[at][..., None]
        squared_error += float((np.square(errors, out=errors).reshape(rows.shape) @ costs).sum())
    if not storage.block:
        scales = scales.reshape([size if axis in layout.axes else 1 for axis, size in enumerate(layout.shape)])
    measure = (_squared(matrix) or 1) if powers is None else len(matrix)
    method = "compensated" if feedback else "nearest"
    return Quantized(np.ascontiguousarray(layout.tensor(codes)), scales, math.sqrt(squared_error / measure), 0, method)


def _scales(rows: Array, peaks: Array, costs: Array, storage: Storage) -> Array:
    """By [channel, block]. At 4 bits it pays to clip the few largest weights."""
    if storage.bits == 8:
        return peaks[:, None]
    size = storage.block or rows.shape[1]
    blocks = np.ascontiguousarray(rows.reshape(len(rows), -1, size).transpose(2, 0, 1))
    if storage.block:
        candidates = compensating.block_scales(blocks, BLOCK_SHARES)
    else:
        candidates = np.multiply.outer(
            np.array(CHANNEL_SHARES, np.float32), np.maximum(peaks, SMALLEST_SCALE * 4)[:, None]
        )
    weights = (costs + costs.mean() / 4).reshape(-1, size).T
    losses = []
    for scales in candidates:
        errors = np.rint(blocks / scales).clip(-8, 7) * scales - blocks
        losses.append(np.einsum("scb,scb,sb->cb", errors, errors, weights))
    best: Array = np.take_along_axis(candidates, np.argmin(losses, 0)[None], 0)[0]
    return best


def _compensated(rows: Array, feedback: Sequence[Feedback], storage: Storage, codes: Array, scales: Array) -> float:
    """Fills `codes`, and the blocks' `scales`. Returns the expected squared error of the results."""
    squared_error, columns, by_column = 0.0, np.ascontiguousarray(rows.T), np.empty(rows.shape[::-1], np.int8)
    for part in feedback:
        given = None if storage.block else scales[:, 0]
        found, chosen, residues = compensating.round_span(columns[part.order], part, given, 2 ** (storage.bits - 1) - 1)
        by_column[part.order] = found
        if storage.block:
            scales[:, part.order[:: storage.block] // storage.block] = chosen.T
        squared_error += float(residues @ part.costs)
    codes[:] = by_column.T
    return squared_error


def _cancelling(steps: Array) -> Array:
    """Whole numbers for [channel, tap, input] whose errors nearly cancel, where plain rounding's would add up:
    over a channel, since inputs have a mean, and within a window, since neighbouring pixels are alike."""
    sums = steps.sum(1, keepdims=True) if steps.shape[1] > 1 else steps
    totals: Array = np.rint(sums + (sums - np.rint(sums)).mean(2, keepdims=True) * (sums.shape[2] > 1))
    if steps.shape[1] == 1:
        return totals
    codes: Array = np.floor(steps)
    # Those with the largest fractions go up, as many as the total needs.
    order = np.argsort(codes - steps, axis=1, kind="stable")
    raised = np.empty(steps.shape, bool)
    np.put_along_axis(raised, order, np.arange(steps.shape[1])[:, None] < totals - codes.sum(1, keepdims=True), axis=1)
    codes += raised
    return codes


def _squared(array: Array) -> float:
    flat = array.ravel("K")
    return float(flat @ flat)
