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
STATISTICS = ("REDUCE_MIN", "REDUCE_MAX", "MEAN")  # the last is of the squares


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


@lru_cache(maxsize=1)  # a precision search writes one model many times
def calibrate(model: Model, examples: tuple[Example, ...]) -> dict[Value, Range]:
    """Run the float model with reductions attached, so that no activation outlives its use."""
    watched = {name: _candidates(graph) for name, graph in model.entries.items()}
    probes = {name: _probe(model.entries[name], values) for name, values in watched.items() if values}
    seen: dict[Value, list[list[float]]] = defaultdict(list)
    if examples := tuple(example for example in dict.fromkeys(examples) if example.entry in probes):
        with scratch() as folder, closing(LiteRT()) as runtime:
            flatbuffer.save(Model(probes, model.initializer), folder / MAIN_FILE)
            runtime.load(folder)
            for number, example in enumerate(examples, 1):
                progress.say(f"calibrating on example {number} of {len(examples)}")
                outputs = runtime.call(example.entry, read_arrays(example.inputs)).outputs
                for position, value in enumerate(watched[example.entry]):
                    seen[value].append([outputs[f"{op}.{position}"].item() for op in STATISTICS])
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
    outputs = {}
    for position, value in enumerate(values):
        x = value
        if not value.inferred_shape or value.rank > 4:
            x = ops.emit("RESHAPE", [value, ops.vector([-1])], "float32", (value.size,))
        operands = {"REDUCE_MIN": x, "REDUCE_MAX": x, "MEAN": ops.elementwise("SQUARE", x)}
        for op in STATISTICS:
            outputs[f"{op}.{position}"] = ops.emit(op, [operands[op], ops.vector(range(x.rank))], "float32", ())
    return Graph(graph.inputs, outputs)


def _range(rows: Sequence[Sequence[float]]) -> Range:
    lows, highs, powers = np.array(rows).T
    if np.isnan(powers).any():
        return Range(math.nan, math.nan, math.nan)
    return Range(-_bound(-lows), _bound(highs), math.sqrt(min(powers[powers > 0], default=0.0)))


def _bound(extremes: Array) -> float:
    """The fewer the examples, the further unseen ones may go. An extreme that different examples share is a limit."""
    top = float(extremes.max(initial=0))
    if np.count_nonzero(extremes == top) > 1:
        return top
    return top * (1 + min(HEADROOM / len(extremes), MAX_HEADROOM))
