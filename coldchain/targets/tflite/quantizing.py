"""A copy of a legalized graph whose activations are int8 too, wherever their calibrated ranges are safe."""

import math

import numpy as np

from coldchain.core.errors import UnsupportedError
from coldchain.graph import constants
from coldchain.graph.ir import Graph, Node, Value
from coldchain.quantization.quantizer import Quantizer
from coldchain.quantization.rounding import SENTINEL
from coldchain.store.arrays import Array
from coldchain.targets.tflite import calibrating, hazards, tensors, trained
from coldchain.targets.tflite.builtins import LAYERS, MOVING, RESCALING
from coldchain.targets.tflite.tensors import Grid, like, on_grid
from coldchain.targets.tflite.weights import Copy, is_narrow

MAX_NOISE = 0.02  # the relative error that a calibrated range may bring to a vector
TYPICAL_SIDE = 16  # of an image whose size is dynamic
MAX_EDGE = 1e8
MAX_RESCALING = 100  # XNNPACK's integer kernels take a ratio of scales up to 256, and down to about 1/1000
FIXED_GRIDS = {
    "tfl.LOGISTIC": Grid(np.array([1 / 256], np.float32), -128),
    "tfl.TANH": Grid(np.array([1 / 128], np.float32), 0),
}


class IntegerCopy(Copy):
    """A value of the original may have a float form, an int8 form, or both."""

    def __init__(self, quantizer: Quantizer, graph: Graph, integer_io: bool) -> None:
        super().__init__(quantizer, graph)
        self.integer_io = integer_io
        self.ranges = calibrating.ranges(graph, quantizer.seen)
        self.unsteady = self.masks | hazards.averages(graph)
        self.trained = trained.grids(graph)
        self.integers: dict[Value, Value] = {}

    def steady(self) -> set[Value]:
        return {value for value in self.ranges if self._calibrated(value)}

    def _input(self, name: str, value: Value) -> Value:
        if not self.integer_io or value.dtype != "float32":
            return super()._input(name, value)
        return self.integers.setdefault(value, on_grid("Placeholder", [], value, self._edge(name, value)))

    def _output(self, name: str, value: Value) -> Value:
        if not self.integer_io or value.dtype != "float32":
            return self._plain(value)
        return self.integers.get(value) or self._integer(value, self._edge(name, value))

    def _copy(self, node: Node) -> None:
        if node.op == trained.OP:
            self.integers[node.output] = self._integer(node.inputs[0], self.trained[node.output])
        elif result := self._static_layer(node) if node.op in LAYERS else self._between_layers(node):
            self.integers[node.output] = result
        else:
            super()._copy(node)

    def _static_layer(self, node: Node) -> Value | None:
        layout = LAYERS[node.op]
        x, weight, bias = node.inputs[layout.x], node.inputs[1], node.inputs[layout.bias :]
        taken = tensors.grid_of(self.integers[x]) if x in self.integers else self._calibrated(x)
        given = self._calibrated(node.output)
        if not (taken and given and x in self.ranges) or not all(map(constants.is_constant, bias)):
            return None
        if self._relaxed(node) or (is_narrow(node) and x not in self.integers):
            return None
        storage = self._storage(node, 1, math.hypot(self.ranges[x].noise, self.ranges[node.output].noise))
        if not storage or storage.bits != 8 or storage.axes != (layout.channel_axis,):
            return None
        codes, scales = self._stored(weight, storage)
        offsets, least = self._bias_and_least_scales(node, taken, given)
        if (scales.ravel() < least).any():
            codes, scales = self._stored(weight, storage, least)
        products = scales.ravel() * taken.scales
        if not (products / given.scales).max() < MAX_RESCALING:
            return None
        operands = [*node.inputs[: layout.bias], tensors.small(np.rint(offsets / products), "int32", Grid(products))]
        operands[layout.x], operands[1] = self._integer(x, taken), codes
        if node.op == "tfl.TRANSPOSE_CONV":
            operands[0] = self._plain(operands[0])
        return on_grid(node.op, operands, node.output, given, node.attrs)

    def _bias_and_least_scales(self, layer: Node, taken: Grid, given: Grid) -> tuple[Array, Array]:
        layout = LAYERS[layer.op]
        weight, bias, axis = layer.inputs[1], layer.inputs[layout.bias :], layout.channel_axis
        offsets = constants.evaluate(bias[0]) if bias else np.zeros(weight.shape[axis] or 0, np.float32)
        # A channel with tiny weights gets a coarser scale, so that its bias fits in int32 and its results are not lost.
        least = np.maximum(np.abs(offsets), given.scales) / taken.scales / 2**30
        return offsets, np.maximum(least, trained.weight_scales(weight, axis) if self.trained else 0.0)

    def _between_layers(self, node: Node) -> Value | None:
        """An op without weights stays in int8 if that is how its operands arrive."""
        floats = [x for x in node.inputs if x.dtype == "float32"]
        if node.op not in (*MOVING, *RESCALING) or not floats or not all(x in self.integers for x in floats):
            return None
        grids = [tensors.grid_of(self.integers[x]) for x in floats]
        grid = grids[0] if node.op in MOVING else FIXED_GRIDS.get(node.op) or self._calibrated(node.output)
        if grid is None:
            return None
        ratios = [float(each.scales[0] / grid.scales[0]) for each in grids if each]
        if node.op == "tfl.MUL":
            ratios = [math.prod(ratios) * float(grid.scales[0]) * MAX_RESCALING]
        if not all(1 / MAX_RESCALING < ratio < MAX_RESCALING for ratio in ratios):
            return None
        common = grid if node.op in ("tfl.CONCATENATION", "tfl.RELU", "tfl.RELU6") else None  # these keep the codes
        operands = [self._integer(x, common) if x in floats else self._plain(x) for x in node.inputs]
        return on_grid(node.op, operands, node.output, grid, node.attrs)

    def _plain(self, value: Value) -> Value:
        if value not in self.plain and value in self.integers:
            self.plain[value] = like(value, "tfl.DEQUANTIZE", [self.integers[value]])
        return super()._plain(value)

    def _integer(self, value: Value, grid: Grid | None) -> Value:
        """The value in int8: on `grid` if one is given, else as it already is."""
        if grid and value not in self.integers:
            self.integers[value] = on_grid("tfl.QUANTIZE", [self._plain(value)], value, grid)
        present = self.integers[value]
        return present if grid in (None, tensors.grid_of(present)) else on_grid("tfl.QUANTIZE", [present], value, grid)

    def _calibrated(self, value: Value) -> Grid | None:
        """A value's grid, if 256 levels can hold it."""
        seen = self.ranges.get(value)
        if seen is None or value in self.unsteady or value in self.trained:
            return self.trained.get(value)
        if not 1 / MAX_EDGE < seen.reach < SENTINEL:
            return None
        return seen.grid if seen.noise < _tolerated_noise(value) else None

    def _edge(self, name: str, value: Value) -> Grid:
        if value in self.trained:
            return self.trained[value]
        seen = self.ranges.get(value)
        if seen is None or value in self.masks or not 1 / MAX_EDGE < seen.reach < MAX_EDGE:
            raise UnsupportedError(
                f"`{name}` cannot be int8: it holds masks or infinities, or the examples show no range for it. "
                "Give examples that cover it, or turn integer_io off."
            )
        return seen.grid


def _tolerated_noise(value: Value) -> float:
    """Errors at an image's positions partly average out later, so larger images may be rounded more coarsely."""
    sides = value.shape[1:3] if len(value.inferred_shape or ()) == 4 else ()
    return MAX_NOISE * math.sqrt(math.sqrt(math.prod(side or TYPICAL_SIDE for side in sides)))
