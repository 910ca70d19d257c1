"""The rounding that a quantization-aware model was trained with, as TensorFlow's FakeQuant ops define it."""

from dataclasses import dataclass

import numpy as np

from coldchain.graph.ir import Node
from coldchain.store.arrays import Array

OPS = ("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")


@dataclass(frozen=True)
class Levels:
    """`step * n`, for each whole n from `first` to `last`. With several ranges, they lie along the last axis."""

    step: Array
    per_unit: Array  # 1 / step, as TensorFlow rounds it
    first: Array
    last: Array

    @classmethod
    def of(cls, node: Node, *ends: Array) -> "Levels":
        """The range is moved so that zero is a level."""
        low, high = (
            np.asarray(end, np.float32) for end in ends or (node.attrs.get("min", -6), node.attrs.get("max", 6))
        )
        steps = np.float32(2 ** node.attrs.get("num_bits", 8) - 1 - node.attrs.get("narrow_range", False))
        width = np.where(high > low, high - low, np.float32(1))
        zero = np.clip(np.floor(-low * (steps / width) + np.float32(0.5)), 0, steps)
        return cls(width / steps, steps / width, -zero, np.where(high > low, steps - zero, -zero))

    @property
    def low(self) -> Array:
        return self.first * self.step

    @property
    def high(self) -> Array:
        return self.last * self.step


def evaluate(node: Node, x: Array, *ends: Array) -> Array:
    levels = Levels.of(node, *ends)
    inside = np.clip(x, levels.low, levels.high)
    return np.asarray(np.floor((inside - levels.low) * levels.per_unit + (levels.first + 0.5)) * levels.step)
