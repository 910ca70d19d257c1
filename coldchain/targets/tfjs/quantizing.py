"""Weights in fewer bits, in the forms that stock TF.js widens as it loads them: it has one scale for a tensor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from coldchain.quantization.quantizer import Quantizer, Scheme
from coldchain.quantization.rounding import FLOAT16, Storage
from coldchain.quantization.weights import TENSORFLOW, Weight
from coldchain.store.arrays import Array

SPREAD = 2.0**16
"""A fused bias is divided by its channel's factor, so a dead channel's must not be near zero."""


@dataclass(frozen=True)
class Encoded:
    codes: Array
    quantization: dict[str, Any]  # the manifest's entry
    factors: Array | None = None  # the weight is what TF.js loads, times these


def scheme(mode: str, by_channel: bool = True) -> Scheme:
    """At 16 bits one scale is fine enough, and costs nothing at run time."""

    def ladder(weight: Weight) -> list[Storage]:
        eight_bits = Storage("int8", weight.axes, SPREAD) if by_channel else Storage("uint8")
        return [FLOAT16] if mode == "float16" else [eight_bits, Storage("uint16")]

    return Scheme({"uint8": 8, "none": 32}.get(mode, 16), ladder, TENSORFLOW, balances_without_examples=True)


def encode(quantizer: Quantizer, weight: Weight) -> Encoded | None:
    """None: as float32."""
    if not (storage := quantizer.storage(weight)):
        return None
    rounded = quantizer.rounded(weight, storage)
    if storage == FLOAT16:
        return Encoded(rounded.codes, {"dtype": "float16"})
    scale = float(rounded.scales.max())  # TF.js widens in float64
    if storage.dtype == "uint16":
        return Encoded(rounded.codes, {"dtype": "uint16", "scale": scale, "min": -rounded.zero * scale})
    # Each channel is stretched to the widest one's range, and the graph shrinks it back.
    quantization = {"dtype": "uint8", "scale": scale, "min": -128 * scale}
    return Encoded(rounded.codes.view(np.uint8) ^ 128, quantization, rounded.scales / scale)
