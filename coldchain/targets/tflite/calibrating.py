"""The ranges of activations on the examples."""

import math
from dataclasses import dataclass

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Graph, Value
from coldchain.quantization.statistics import Seen
from coldchain.store.arrays import Array
from coldchain.targets.tflite.builtins import LAYERS, MOVING, RESCALING
from coldchain.targets.tflite.tensors import Grid

HEADROOM = 1.5  # divided by the number of examples
MAX_HEADROOM = 0.5


@dataclass(frozen=True)
class Range:
    low: float  # with headroom, and including zero
    high: float
    typical: float  # the root mean square on a quiet example

    @property
    def reach(self) -> float:
        """NaN if a NaN was seen."""
        return float(np.max([self.high, -self.low]))

    @property
    def noise(self) -> float:
        """The relative error of rounding to 256 levels."""
        return (self.high - self.low) / 255 / math.sqrt(12) / self.typical if self.typical else math.inf

    @property
    def grid(self) -> Grid:
        scale = (self.high - self.low) / 255
        return Grid(np.array([scale], np.float32), round(-self.low / scale) - 128)


def candidates(graph: Graph) -> list[Value]:
    """The values that could become int8, in the order that they are computed."""
    running, _ = constants.split(graph)
    reached = {*graph.inputs.values()}
    wanted = {*graph.inputs.values(), *graph.outputs.values()}
    for node in running:
        if node.op in LAYERS:
            wanted |= {node.inputs[LAYERS[node.op].x], node.output}
            reached.add(node.output)
        elif node.op in MOVING and node.inputs[0] in reached:
            reached.add(node.output)
        elif node.op in RESCALING and all(x in reached for x in node.inputs if x.dtype == "float32"):
            wanted.add(node.output)
            reached.add(node.output)
    values = (value for node in running for value in node.outputs)
    return [value for value in values if value in wanted and value.dtype == "float32"]


def range_of(seen: Seen) -> Range:
    powers = seen.squares.mean(1)
    if np.isnan(powers).any():
        return Range(math.nan, math.nan, math.nan)
    typical = math.sqrt(min(powers[powers > 0], default=0.0))
    return Range(-_bound(-seen.lows.min(1)), _bound(seen.highs.max(1)), typical)


def _bound(extremes: Array) -> float:
    """The fewer the examples, the further unseen ones may go. An extreme that different examples share is a limit."""
    top = float(extremes.max(initial=0))
    if np.count_nonzero(extremes == top) > 1:
        return top
    return top * (1 + min(HEADROOM / len(extremes), MAX_HEADROOM))
