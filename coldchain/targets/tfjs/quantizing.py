"""Weights in fewer bits, in the forms that stock TF.js widens as it loads them."""

from dataclasses import dataclass
from typing import Any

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
class Quantized:
    codes: Array
    quantization: dict[str, Any]  # the manifest's entry
    error: float
    factors: Array | None = None  # by channel: the weight is what TF.js loads, times these


def quantize(weight: Weight, plan: Plan, per_channel: bool = True) -> tuple[Quantized | None, Layer | None]:
    """How the weight is stored (None: as float32), and its layer if the plan's mode can quantize it."""
    array = constants.evaluate(weight.value)
    axes = weight.axes if per_channel else ()
    quantized = _in_mode(array, axes, plan.mode)
    if not quantized:
        return None, None
    layer = Layer(name=weight.name, size=weight.nbytes, error=quantized.error)
    return _in_mode(array, axes, KEPT_AS[plan.mode]) if weight.name in plan.keep else quantized, layer


def _in_mode(array: Array, axes: tuple[int, ...], mode: str) -> Quantized | None:
    if mode == "none" or rounding.has_sentinels(array):
        return None
    if mode == "float16":
        half = rounding.to_float16(array)
        return None if half is None else Quantized(half, {"dtype": mode}, rounding.relative_error(array, half))
    # At 16 bits one scale is fine enough, and costs nothing at run time.
    return _per_channel(array, axes) if mode == "uint8" and axes else _per_tensor(array, mode)


def _per_tensor(array: Array, dtype: str) -> Quantized:
    rounded = rounding.asymmetric(array, (), dtype)
    scale = rounded.scale.item()
    zero = 0 if rounded.offset is None else round(-rounded.offset.item() / scale)
    quantization = {"dtype": dtype, "scale": scale, "min": -zero * scale}  # TF.js widens in float64
    return Quantized(rounded.codes, quantization, rounding.relative_error(array, rounded.widened()))


def _per_channel(array: Array, axes: tuple[int, ...]) -> Quantized:
    """Each channel is stretched to the widest one's range, and the graph shrinks it back."""
    others = tuple(axis for axis in range(array.ndim) if axis not in axes)
    peaks = np.maximum(array.max(others, keepdims=True), -array.min(others, keepdims=True))
    scale = max(float(peaks.max()) / 127, 1e-30)
    factors = np.maximum(peaks / np.float32(127 * scale), np.float32(SMALLEST_FACTOR))
    steps = factors * np.float32(scale)
    residue = np.divide(array, steps, order="C")
    codes = np.rint(residue)
    residue -= codes
    residue *= steps
    error = float(np.linalg.norm(residue)) / (float(np.linalg.norm(array)) or 1.0)
    codes += 128
    return Quantized(codes.astype(np.uint8), {"dtype": "uint8", "scale": scale, "min": -128 * scale}, error, factors)
