"""The ranges of activations on the examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Graph, Value
from coldchain.quantization.statistics import Seen
from coldchain.store.arrays import Array
from coldchain.targets.tflite import trained
from coldchain.targets.tflite.builtins import LAYERS, MOVING, RESCALING
from coldchain.targets.tflite.tensors import Grid

HEADROOM = 1.5  # divided by the number of examples
MAX_HEADROOM = 0.5
SCORE_ROOM = 0.5
FEW_EXAMPLES = 4
OFF_THE_TIES = 2e-4
ENOUGH_TO_CLIP, LARGE, LEAST_KEPT = 32, 512, 0.75  # examples, numbers in a tensor, and of its range
SYMMETRIC = 0.6
SHARES = ("tfl.SOFTMAX", "tfl.LOGISTIC")


@dataclass(frozen=True)
class Range:
    low: float  # with headroom, and including zero
    high: float
    typical: float  # the root mean square on a quiet example
    outer: tuple[float, float] | None = None  # wider bounds for the grid, where clipping would change a verdict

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
        low, high = self.outer or (self.low, self.high)
        # Pixels from -1 to 1 would lie just between levels, and round either way at random.
        scale = (high - low) / 255 * (1 + OFF_THE_TIES * math.isclose(low, -high, rel_tol=1e-5))
        return Grid(np.array([scale], np.float32), round(-low / scale) - 128)


def candidates(graph: Graph, everything: bool = False) -> list[Value]:
    """The values that could become int8, in the order that they are computed."""
    running, _ = constants.split(graph)
    if everything:
        return [value for node in running for value in node.outputs if value.dtype == "float32" and value.size != 0]
    reached = {*graph.inputs.values()}
    wanted = {*graph.inputs.values(), *graph.outputs.values()}
    for node in running:
        if node.op in LAYERS:
            wanted |= {node.inputs[LAYERS[node.op].x], node.output}
            reached.add(node.output)
        elif node.op == trained.OP or (node.op in MOVING and node.inputs[0] in reached):
            reached.add(node.output)
        elif node.op in RESCALING and all(x in reached for x in node.inputs if x.dtype == "float32"):
            wanted.add(node.output)
            reached.add(node.output)
    values = (value for node in running for value in node.outputs)
    return [value for value in values if value in wanted and value.dtype == "float32"]


def ranges(graph: Graph, seen: Mapping[Value, Seen], tight: bool = False, clips: bool = False) -> dict[Value, Range]:
    """Scores get room to spare: a model is far surer of some inputs than it is of any example.

    `tight` gives them less, the more examples there are, for a model that has no other way to gain precision.
    `clips` leaves out the rare peaks of the tensors in between.
    """
    found, scores = {value: range_of(each) for value, each in seen.items()}, _scores(graph)
    for value in found.keys() - scores - {*graph.inputs.values(), *graph.outputs.values()} if clips else ():
        if len(seen[value].highs) >= ENOUGH_TO_CLIP and (value.size or 0) >= LARGE:
            found[value] = replace(found[value], low=-_clipped(-seen[value].lows), high=_clipped(seen[value].highs))
    for value in scores:
        if value in found and math.isfinite(found[value].reach):
            outer = (0.0, 1.0) if value.op in SHARES else _with_room(found[value], seen[value], tight)
            found[value] = replace(found[value], outer=outer)
    return found


def _scores(graph: Graph) -> set[Value]:
    """Outputs that are not images, and the values that they are a softmax or a mere rearrangement of."""
    scores = set()
    for value in graph.outputs.values():
        if len(value.inferred_shape or ()) < 4:
            scores.add(value)
            while value.op in (*MOVING, "tfl.SOFTMAX", "tfl.LOG_SOFTMAX"):
                scores.add(value := value.node.inputs[0])
    return scores


def _with_room(usual: Range, seen: Seen, tight: bool) -> tuple[float, float]:
    """Half of the span more at each end that is no limit. Many classes compete only for the top."""
    lows, highs = seen.lows, seen.highs
    room = SCORE_ROOM * float(highs.max() - lows.min()) * (min(1, FEW_EXAMPLES / len(highs)) if tight else 1)
    below = room if -lows.min() > SYMMETRIC * highs.max() else 0
    low = usual.low if _is_limit(-lows) or not usual.low else min(usual.low, float(lows.min()) - below)
    return low, usual.high if _is_limit(highs) else max(usual.high, float(highs.max()) + room)


def range_of(seen: Seen) -> Range:
    powers = seen.powers
    if np.isnan(powers).any():
        return Range(math.nan, math.nan, math.nan)
    typical = math.sqrt(min(powers[powers > 0], default=0.0))
    return Range(-_bound(-seen.lows), _bound(seen.highs), typical)


def _bound(extremes: Array) -> float:
    """The fewer the examples, the further unseen ones may go."""
    top = float(extremes.max(initial=0))
    if _is_limit(extremes):
        return top
    return top * (1 + min(HEADROOM / len(extremes), MAX_HEADROOM))


def _clipped(extremes: Array) -> float:
    """Among many numbers, finer steps for all are worth more than the very peak of one example in ten."""
    top = extremes.max(initial=0)
    return float(np.maximum(np.quantile(extremes, 0.9), LEAST_KEPT * top) if math.isfinite(top) else top)


def _is_limit(extremes: Array) -> bool:
    """An extreme that different examples share."""
    return bool(np.count_nonzero(extremes == extremes.max(initial=0)) > 1)
