"""The ranges of activations on the examples."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from coldchain import progress
from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Model, Value
from coldchain.results import Example
from coldchain.store.arrays import Array, read_arrays
from coldchain.store.home import scratch
from coldchain.targets.tflite import MAIN_FILE, flatbuffer
from coldchain.targets.tflite.builtins import LAYERS, MOVING, RESCALING
from coldchain.targets.tflite.runtime import LiteRT
from coldchain.targets.tflite.tensors import Grid

HEADROOM = 1.5  # divided by the number of examples
MAX_HEADROOM = 0.5
STATISTICS = ("low", "high", "power", "peaks")
OUTLIER_RATIO = 3  # to the peak that nine channels in ten stay under
MAX_OUTLIERS = 4
MIN_WIDTH = 128  # narrower layers would grow too much by setting channels apart


@dataclass(frozen=True)
class Range:
    low: float  # with headroom, and including zero
    high: float
    typical: float  # the root mean square on a quiet example
    outliers: tuple[int, ...] = ()  # of a dense layer's input: the few channels that dwarf the others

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


@lru_cache(maxsize=1)  # a precision search writes one model many times
def calibrate(model: Model, examples: tuple[Example, ...]) -> dict[Value, Range]:
    """Run the float model with reductions attached, so that no activation outlives its use."""
    if not examples:
        return {}
    watched = {name: _candidates(graph) for name, graph in model.entries.items()}
    probes = {name: _probe(model.entries[name], values) for name, values in watched.items() if values}
    seen: dict[Value, list[list[Array]]] = defaultdict(list)
    if examples := tuple(example for example in dict.fromkeys(examples) if example.entry in probes):
        with scratch() as folder, closing(LiteRT()) as runtime:
            flatbuffer.save(Model(probes, model.initializer), folder / MAIN_FILE)
            runtime.load(folder)
            for number, example in enumerate(examples, 1):
                progress.say(f"calibrating on example {number} of {len(examples)}")
                outputs = runtime.call(example.entry, read_arrays(example.inputs)).outputs
                for position, value in enumerate(watched[example.entry]):
                    seen[value].append([outputs[f"{kind}.{position}"] for kind in STATISTICS])
    return {value: _range(rows) for value, rows in seen.items()}


def _candidates(graph: Graph) -> list[Value]:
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


def _probe(graph: Graph, values: Sequence[Value]) -> Graph:
    def reduced(op: str, x: Value, kept: int = 0) -> Value:
        return ops.emit(op, [x, ops.vector(range(x.rank - kept))], "float32", x.shape[x.rank - kept :])

    widths = {node.inputs[0]: node.inputs[1].shape[1] for node in graph.nodes() if node.op == "FULLY_CONNECTED"}
    outputs: dict[str, Value] = {}
    for position, x in enumerate(values):
        by_channel = x in widths
        if not x.inferred_shape or x.rank > 4:
            width = widths.get(x) or 1
            x = ops.emit("RESHAPE", [x, ops.vector([-1, width])], "float32", (x.size and x.size // width, width))
        squares = ops.elementwise("SQUARE", x)
        low, high, power = reduced("REDUCE_MIN", x), reduced("REDUCE_MAX", x), reduced("MEAN", squares)
        peaks = reduced("REDUCE_MAX", squares, kept=1) if by_channel else ops.elementwise("SQUARE", high)
        outputs |= {f"{kind}.{position}": y for kind, y in zip(STATISTICS, (low, high, power, peaks), strict=True)}
    return Graph(graph.inputs, outputs)


def _range(rows: Sequence[Sequence[Array]]) -> Range:
    lows, highs, powers, squared_peaks = (np.array(column, np.float64) for column in zip(*rows, strict=True))
    if np.isnan(powers).any():
        return Range(math.nan, math.nan, math.nan)
    typical = math.sqrt(min(powers[powers > 0], default=0.0))
    return Range(-_bound(-lows), _bound(highs), typical, _outliers(np.sqrt(squared_peaks.max(0))))


def _outliers(peaks: Array) -> tuple[int, ...]:
    if peaks.size < MIN_WIDTH or not np.isfinite(peaks).all():
        return ()
    ordinary = np.quantile(peaks, 0.9)
    loudest = np.argsort(-peaks, kind="stable")[:MAX_OUTLIERS]
    return tuple(int(channel) for channel in loudest if peaks[channel] > OUTLIER_RATIO * ordinary > 0)


def _bound(extremes: Array) -> float:
    """The fewer the examples, the further unseen ones may go. An extreme that different examples share is a limit."""
    top = float(extremes.max(initial=0))
    if np.count_nonzero(extremes == top) > 1:
        return top
    return top * (1 + min(HEADROOM / len(extremes), MAX_HEADROOM))
