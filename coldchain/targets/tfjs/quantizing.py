"""Weights in fewer bits, in the forms that stock TF.js widens as it loads them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from coldchain.graph import constants
from coldchain.quantization import rounding
from coldchain.quantization.rounding import Weight
from coldchain.results import Layer
from coldchain.store.arrays import Array
from coldchain.targets.base import Plan

KEPT_AS = {"uint8": "uint16", "uint16": "none", "float16": "none"}
SMALLEST_FACTOR = 2.0**-16
"""A fused bias is divided by its channel's factor, so a dead channel's must not be near zero."""


@dataclass(frozen=True)
class Factors:
    """A weight is what TF.js loads, times these."""

    channels: Array  # broadcasts against the weight
    rows: Array | None = None  # one for each input of a dense layer


@dataclass(frozen=True)
class Quantized:
    codes: Array
    quantization: dict[str, Any]  # the manifest's entry
    error: float
    factors: Factors | None = None


def quantize(
    weight: Weight, plan: Plan, factors: Literal["none", "channels", "rows too"]
) -> tuple[Quantized | None, Layer | None]:
    """How the weight is stored (None: as float32), and its layer if the plan's mode can quantize it."""
    array = constants.evaluate(weight.value)
    if rounding.has_sentinels(array):
        return None, None
    # At 16 bits one scale is fine enough, and costs nothing at run time.
    by_channel = plan.mode == "uint8" and factors != "none" and weight.axes
    quantized = _per_channel(array, weight.axes, factors == "rows too") if by_channel else _whole(array, plan.mode)
    if not quantized:
        return None, None
    layer = Layer(name=weight.name, size=weight.nbytes, error=quantized.error)
    return _whole(array, KEPT_AS[plan.mode]) if weight.name in plan.keep else quantized, layer


def _whole(array: Array, mode: str) -> Quantized | None:
    if mode == "float16" and (half := rounding.to_float16(array)) is not None:
        return Quantized(half, {"dtype": mode}, rounding.relative_error(array, half))
    return _per_tensor(array, mode) if mode in ("uint8", "uint16") else None


def _per_tensor(array: Array, dtype: str) -> Quantized:
    rounded = rounding.asymmetric(array, (), dtype)
    scale = rounded.scale.item()
    zero = 0 if rounded.offset is None else round(-rounded.offset.item() / scale)
    quantization = {"dtype": dtype, "scale": scale, "min": -zero * scale}  # TF.js widens in float64
    return Quantized(rounded.codes, quantization, rounding.relative_error(array, rounded.widened()))


def _per_channel(array: Array, axes: tuple[int, ...], is_dense: bool) -> Quantized:
    """Each channel is stretched to the widest one's range, and the graph shrinks it back."""
    summed = tuple(axis for axis in range(array.ndim) if axis not in axes)
    rows = _row_factors(array) if is_dense else None
    steps = np.divide(array, 1 if rows is None else rows[:, None], order="C")
    peaks = np.maximum(steps.max(summed, keepdims=True), -steps.min(summed, keepdims=True))
    scale = max(float(peaks.max()) / 127, 1e-30)
    channels = np.maximum(peaks / np.float32(127 * scale), np.float32(SMALLEST_FACTOR))
    steps /= channels * np.float32(scale)
    codes = _by_window(steps, summed) if summed[:2] == (0, 1) and array.ndim == 4 else _centred(steps, summed)
    np.clip(codes, -128, 127, out=codes)

    steps -= codes
    steps *= channels * np.float32(scale)
    if rows is not None:
        steps *= rows[:, None]
    error = float(np.linalg.norm(steps)) / (float(np.linalg.norm(array)) or 1.0)
    codes += 128
    quantization = {"dtype": "uint8", "scale": scale, "min": -128 * scale}
    return Quantized(codes.astype(np.uint8), quantization, error, Factors(channels, rows))


def _row_factors(array: Array) -> Array | None:
    """Trained transformers meet their few huge inputs with small weights, which a channel's step would drown."""
    squares = np.square(array)
    sizes = np.sqrt(squares @ (1 / np.maximum(squares.sum(0), np.float32(1e-30))))
    # The narrower the layer, the more its factors cost, and the more its rows differ by chance.
    if not sizes.max() > max(1.5, 1 + 256 / array.shape[1]) * sizes.min():
        return None
    factors: Array = np.maximum(sizes / sizes.max(), np.float32(2**-8))
    return factors


def _centred(steps: Array, summed: tuple[int, ...]) -> Array:
    """Whole numbers whose errors nearly cancel in each sum: inputs have a mean, which would add them all up."""
    codes: Array = np.rint(steps)
    bias = steps.mean(summed, keepdims=True) - codes.mean(summed, keepdims=True)
    np.rint(np.add(steps, bias, out=codes), out=codes)
    return codes


def _by_window(steps: Array, summed: tuple[int, ...]) -> Array:
    """The same for a convolution. Neighbouring pixels are alike, so the errors also cancel within each window."""
    taps = steps.reshape(-1, *steps.shape[2:])
    totals = _centred(taps.sum(0), (0,)) if 2 in summed else np.rint(taps.sum(0))
    if len(taps) == 1:
        return totals.reshape(steps.shape)
    codes: Array = np.floor(taps)
    # Those with the largest fractions go up, as many as the total needs.
    order = np.argsort(codes - taps, axis=0, kind="stable")
    raised = np.empty(taps.shape, bool)
    np.put_along_axis(raised, order, np.arange(len(taps))[:, None, None] < totals - codes.sum(0), axis=0)
    codes += raised
    return codes.reshape(steps.shape)
