"""The types that a weight can be stored in, and rounding to them."""

import math
from dataclasses import dataclass

import numpy as np

from coldchain.store.arrays import Array

SENTINEL = 1e4
"""From this magnitude on, a number is taken for a mask or a padding value. BERT's masks are -1e4."""
CHUNK = 2**17  # numbers that are rounded at a time, so that they stay in the processor's cache
SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)  # runtimes flush anything smaller to zero


@dataclass(frozen=True)
class Storage:
    """One way in which a format can hold a weight."""

    dtype: str  # float16; int8, symmetric with a scale per channel; uint8 or uint16, over the tensor's range
    axes: tuple[int, ...] = ()  # of the channels
    spread: float = 2.0**24  # the widest ratio of two scales, so that a dead channel's is sane too

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.dtype).itemsize


FLOAT16 = Storage("float16")


@dataclass(frozen=True)
class Quantized:
    """Stands for `(codes - zero) * scales`. The scales are float32 and broadcast against the codes."""

    codes: Array
    scales: Array
    error: float  # relative
    zero: int = 0

    def widened(self) -> Array:
        array: Array = (self.codes.astype(np.float32) - self.zero) * self.scales
        return array


def quantize(
    array: Array, storage: Storage, window: tuple[int, ...] = (), least: Array | None = None
) -> Quantized | None:
    """None if the storage cannot hold the array. Zero stays zero. No scale is smaller than `least`."""
    if storage.dtype == "float16":
        return _as_float16(array)
    if has_sentinels(array):
        return None
    if storage.dtype.startswith("u"):
        return _over_its_range(array, storage.dtype)
    others = tuple(axis for axis in range(array.ndim) if axis not in storage.axes)
    peaks = np.maximum(array.max(others, keepdims=True), -array.min(others, keepdims=True))
    scales = np.maximum(peaks / 127, max(float(peaks.max()) / 127 / storage.spread, SMALLEST_SCALE))
    if least is not None:
        scales = np.maximum(scales, least.reshape(scales.shape), dtype=np.float32)
    order = [*storage.axes, *window, *(axis for axis in others if axis not in window)]
    codes, squared_error = np.empty(array.shape, np.int8), 0.0
    source, steps_of, target = (each.transpose(order) for each in (array, scales, codes))
    taps = math.prod(array.shape[axis] for axis in window)
    count = max(1, CHUNK * len(source) // array.size) if storage.axes else len(source)
    for part in (slice(start, start + count) for start in range(0, len(source), count)):
        step = steps_of[part] if storage.axes else steps_of
        steps = np.divide(source[part], step, order="C")
        whole = np.clip(_cancelling(steps.reshape(step.size, taps, -1)), -127, 127).reshape(steps.shape)
        target[part] = whole
        squared_error += _squared((steps - whole) * step)
    return Quantized(codes, scales, math.sqrt(squared_error / (_squared(array) or 1)))


def has_sentinels(array: Array) -> bool:
    """Whether it holds an infinity, a NaN or a huge number. One such value would flatten its whole channel."""
    return not (array.min(initial=0) > -SENTINEL and array.max(initial=0) < SENTINEL)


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


def _over_its_range(array: Array, dtype: str) -> Quantized:
    top, low = int(np.iinfo(dtype).max), float(array.min(initial=0))
    scale = np.float32(max((float(array.max(initial=0)) - low) / top, SMALLEST_SCALE))
    zero = round(-low / float(scale))
    steps = array / scale + zero
    codes = np.clip(np.rint(steps), 0, top).astype(dtype, order="C")
    steps -= codes
    return Quantized(codes, np.asarray(scale), float(scale) * math.sqrt(_squared(steps) / (_squared(array) or 1)), zero)


def _as_float16(array: Array) -> Quantized | None:
    """None where float16 would turn a finite number into an infinity, or flush the tensor towards zero."""
    largest = max(array.max(initial=0), -array.min(initial=0))
    if not math.isfinite(largest):
        largest = np.abs(array[np.isfinite(array)]).max(initial=0)
    limits = np.finfo(np.float16)
    if largest and not float(limits.smallest_normal) <= largest <= float(limits.max):
        return None
    error = 2.1e-4  # the root mean square of rounding to 11 bits
    return Quantized(array.astype(np.float16, order="C"), np.ones((), np.float32), error)


def _squared(array: Array) -> float:
    flat = array.ravel("K")
    return float(flat @ flat)
