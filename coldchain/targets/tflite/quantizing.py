"""A quantized copy of a legalized model.

A layer runs in the first of these forms that the mode allows and that is safe for it:

    static        int8 weights, between int8 activations with calibrated ranges
    dynamic       int8 weights; the runtime rounds the float input by the range that it has on each call
    weights only  int8 or float16 weights, widened before a float op
    float
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from coldchain.errors import UnsupportedError
from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.quantization.rounding import SENTINEL
from coldchain.results import Layer
from coldchain.targets.base import Plan
from coldchain.targets.tflite import hazards, tensors, weights
from coldchain.targets.tflite.builtins import ACTIVATION, LAYERS, MOVING, RESCALING
from coldchain.targets.tflite.calibrating import Range, calibrate
from coldchain.targets.tflite.tensors import OUTLIERS, QUANTIZATION, Grid

DYNAMIC_OPTIONS: dict[str, dict[str, object]] = {"FULLY_CONNECTED": {"asymmetricQuantizeInputs": True}, "CONV_2D": {}}
MAX_NOISE = 0.02  # the relative error that a calibrated range may bring to a vector
TYPICAL_SIDE = 16  # of an image whose size is dynamic
MIN_CHANNELS = 8  # integer convolutions work on this many inputs at a time, so an image's three are faster in float
MAX_EDGE = 1e8
MAX_RESCALING = 100  # XNNPACK's integer kernels take a ratio of scales up to 256, and down to about 1/1000
FIXED_GRIDS = {
    "LOGISTIC": Grid(np.array([1 / 256], np.float32), -128),
    "TANH": Grid(np.array([1 / 128], np.float32), 0),
}


class Quantizer:
    def __init__(self, model: Model, plan: Plan) -> None:
        self.mode = plan.mode
        self.keep = frozenset(plan.keep)
        self.weights = weights.weights_of(model)
        self.ranges: Mapping[Value, Range] = {} if plan.mode == "float16" else calibrate(model, plan.calibration)
        self.layers: dict[str, Layer] = {}

    def survey(self, node: Node, position: int) -> weights.Survey | None:
        """What is known of an operand, if it is a weight that may be rounded."""
        weight = node.inputs[position]
        if weight not in self.weights.names:
            return None
        return self.weights.survey(weight, weights.channel_axes(node, position) or ())

    def precision(self, node: Node, position: int, noise: float = 0.0) -> str:
        """The type that an operand is stored in. This also lists it as a layer, with its activations' `noise`."""
        weight, survey = node.inputs[position], self.survey(node, position)
        if survey is None:
            return weight.dtype
        eight_bits = self.mode != "float16" and survey.fits_int8 and weights.channel_axes(node, position)
        ladder = [*(["int8"] if eight_bits else []), *(["float16"] if survey.fits_float16 else []), "float32"]
        if ladder == ["float32"]:
            return "float32"
        name = self.weights.names[weight]
        error = math.hypot(survey.error, noise) if eight_bits else weights.FLOAT16_ERROR
        if name not in self.layers or self.layers[name].error < error:
            self.layers[name] = Layer(name=name, size=4 * (weight.size or 0), error=error)
        return ladder[name in self.keep]


class Copy:
    """One graph's quantized copy. A value of the original may have a float form, an int8 form, or both."""

    def __init__(self, quantizer: Quantizer, graph: Graph) -> None:
        self.quantizer = quantizer
        self.original = graph
        self.masks = hazards.masks(graph) if quantizer.mode != "float16" else set()
        self.unsteady = self.masks | hazards.averages(graph)
        self.plain: dict[Value, Value] = {}
        self.integers: dict[Value, Value] = {}
        self.parted: dict[Value, tuple[Value, Value]] = {}
        self.widened: dict[tuple[Value, str], Value] = {}

    def build(self, integer_io: bool = False) -> Graph:
        inputs = {}
        for name, value in self.original.inputs.items():
            inputs[name] = ops.placeholder(value.dtype, value.inferred_shape, name)
            if integer_io and value.dtype == "float32":
                inputs[name] = self.integers[value] = _on_grid("Placeholder", [], value, self._edge(name, value))
            else:
                self.plain[value] = inputs[name]
        for node in constants.split(self.original)[0]:
            if node.op != "Placeholder":
                self._copy(node)
        outputs = {
            name: self._integer_output(name, value) if integer_io and value.dtype == "float32" else self._plain(value)
            for name, value in self.original.outputs.items()
        }
        return Graph(inputs, outputs)

    def _copy(self, node: Node) -> None:
        if result := self._static_layer(node) if node.op in LAYERS else self._between_layers(node):
            self.integers[node.output] = result
        elif result := self._dynamic_layer(node) or self._lookup(node):
            self.plain[node.output] = result
        else:
            attrs = {
                name: Copy(self.quantizer, attr).build() if isinstance(attr, Graph) else attr
                for name, attr in node.attrs.items()
            }
            inputs = [self._operand(node, position) for position in range(len(node.inputs))]
            copy = Node(node.op, inputs, [(out.dtype, out.inferred_shape) for out in node.outputs], attrs, node.name)
            self.plain.update(zip(node.outputs, copy.outputs, strict=True))

    def _static_layer(self, node: Node) -> Value | None:
        layout, survey = LAYERS[node.op], self.quantizer.survey(node, 1)
        x, bias = node.inputs[layout.x], node.inputs[layout.bias :]
        taken = tensors.grid_of(self.integers[x]) if x in self.integers else self._calibrated(x)
        given = self._calibrated(node.output)
        if not (survey and taken and given) or not all(map(constants.is_constant, bias)):
            return None
        noise = math.hypot(*(self.quantizer.ranges[value].noise for value in (x, node.output)))
        if (_is_narrow(node) and x not in self.integers) or self.quantizer.precision(node, 1, noise) != "int8":
            return None
        offsets = constants.evaluate(bias[0]) if bias else np.zeros(survey.peaks.size, np.float32)
        # A channel with tiny weights gets a coarser scale, so that its bias fits in int32 and its results are not lost.
        least = np.maximum(np.abs(offsets), given.scales) / taken.scales / 2**30
        scales = np.maximum(survey.peaks.ravel() / 127, least)
        products = scales * taken.scales
        if not (products / given.scales).max() < MAX_RESCALING:
            return None
        operands = [*node.inputs[: layout.bias], tensors.small(np.rint(offsets / products), "int32", Grid(products))]
        operands[layout.x] = self._integer(x, taken)
        operands[1] = weights.as_int8(node.inputs[1], scales.reshape(survey.peaks.shape))
        if node.op == "TRANSPOSE_CONV":
            operands[0] = self._plain(operands[0])
        return _on_grid(node.op, operands, node.output, given, node.attrs)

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
        if node.op == "MUL":
            ratios = [math.prod(ratios) * float(grid.scales[0]) * MAX_RESCALING]
        if not all(1 / MAX_RESCALING < ratio < MAX_RESCALING for ratio in ratios):
            return None
        common = grid if node.op == "CONCATENATION" else None
        operands = [self._integer(x, common) if x in floats else self._plain(x) for x in node.inputs]
        return _on_grid(node.op, operands, node.output, grid, node.attrs)

    def _dynamic_layer(self, node: Node) -> Value | None:
        if node.op not in DYNAMIC_OPTIONS or node.inputs[0] in self.masks or constants.is_constant(node.inputs[0]):
            return None
        x, weight, *bias = node.inputs
        survey = self.quantizer.survey(node, 1)
        if (
            not survey
            or self.quantizer.precision(node, 1) != "int8"
            or x.shape[-1] != weight.shape[-1]
            or _is_narrow(node)
        ):
            return None
        if node.op == "FULLY_CONNECTED" and (seen := self.quantizer.ranges.get(x)) and seen.outliers:
            return self._outliers_in_float(node, seen.outliers)
        operands = [self._plain(x), weights.as_int8(weight, survey.peaks / 127), *map(self._plain, bias)]
        return _like(node.output, node.op, operands, node.attrs | DYNAMIC_OPTIONS[node.op])

    def _outliers_in_float(self, node: Node, channels: Sequence[int]) -> Value:
        """x W = (x without these channels) W + (these channels) (their rows of W).

        A transformer parks huge values in a few channels, which would take the whole int8 range.
        Products pick and drop them, because XNNPACK has no gather.
        """
        x, weight, *bias = node.inputs
        picker = np.equal.outer(channels, np.arange(weight.shape[1] or 0))
        others = tensors.small(1 - picker.sum(0), "float32")
        options = {name: option for name, option in node.attrs.items() if name != ACTIVATION}
        if x not in self.parted:
            operands = [self._plain(x), tensors.small(picker, "float32", name=OUTLIERS)]
            picked = ops.emit(node.op, operands, "float32", (*x.shape[:-1], len(channels)), **options)
            self.parted[x] = picked, _like(x, "MUL", [self._plain(x), others])
        picked, rest = self.parted[x]
        exact = tensors.small(constants.evaluate(weight)[:, channels], "float32", name=OUTLIERS)
        # Those rows are large too, so the others round more finely without them. Shared weights keep their bytes.
        weight = weight if weight in self.quantizer.weights.shared else ops.mul(weight, others)
        rounded = [rest, weights.as_int8(weight, weights.survey(weight, (0,)).peaks / 127), *map(self._plain, bias)]
        parts = [
            _like(node.output, node.op, rounded, options | DYNAMIC_OPTIONS[node.op]),
            _like(node.output, node.op, [picked, exact], options),
        ]
        return _like(node.output, "ADD", parts, {ACTIVATION: node.attrs.get(ACTIVATION, 0)})

    def _lookup(self, node: Node) -> Value | None:
        """Only the rows that are looked up are widened, each by its own scale."""
        survey = self.quantizer.survey(node, 0) if weights.is_row_lookup(node) else None
        if not survey or self.quantizer.precision(node, 0) != "int8":
            return None
        table, indices, axis = node.inputs[0], self._plain(node.inputs[1]), node.attrs["axis"] % node.inputs[0].rank
        unit = Grid(np.array([1 / 127], np.float32))
        codes = weights.as_int8(table, survey.peaks / 127, unit)
        rows = _on_grid("GATHER", [codes, indices], node.output, unit, node.attrs)
        shape = (*survey.peaks.shape[:axis], *indices.shape, *survey.peaks.shape[axis + 1 :])
        peaks = ops.emit("GATHER", [tensors.small(survey.peaks, "float32"), indices], "float32", shape, **node.attrs)
        return _like(node.output, "MUL", [_like(node.output, "DEQUANTIZE", [rows]), peaks])

    def _operand(self, node: Node, position: int) -> Value:
        weight, survey = node.inputs[position], self.quantizer.survey(node, position)
        precision = self.quantizer.precision(node, position)
        if not survey or precision == "float32":
            return self._plain(weight)
        if (weight, precision) not in self.widened:
            narrow = weights.as_int8(weight, survey.peaks / 127) if precision == "int8" else weights.as_float16(weight)
            self.widened[weight, precision] = _like(weight, "DEQUANTIZE", [narrow])
        return self.widened[weight, precision]

    def _plain(self, value: Value) -> Value:
        if value not in self.plain and value in self.integers:
            self.plain[value] = _like(value, "DEQUANTIZE", [self.integers[value]])
        return self.plain.get(value, value)  # what is in neither is a constant

    def _integer(self, value: Value, grid: Grid | None) -> Value:
        """The value in int8: on `grid` if one is given, else as it already is."""
        if grid and value not in self.integers:
            self.integers[value] = _on_grid("QUANTIZE", [self._plain(value)], value, grid)
        present = self.integers[value]
        return present if grid in (None, tensors.grid_of(present)) else _on_grid("QUANTIZE", [present], value, grid)

    def _calibrated(self, value: Value) -> Grid | None:
        """A value's grid, if 256 levels can hold it."""
        seen = self.quantizer.ranges.get(value)
        if self.quantizer.mode != "int8" or seen is None or value in self.unsteady:
            return None
        if not 1 / MAX_EDGE < seen.reach < SENTINEL:
            return None
        return seen.grid if seen.noise < _tolerated_noise(value) else None

    def _edge(self, name: str, value: Value) -> Grid:
        seen = self.quantizer.ranges.get(value)
        if seen is None or value in self.masks or not 1 / MAX_EDGE < seen.reach < MAX_EDGE:
            raise UnsupportedError(
                f"`{name}` cannot be int8: it holds masks or infinities, or the examples show no range for it. "
                "Give examples that cover it, or turn integer_io off."
            )
        return seen.grid

    def _integer_output(self, name: str, value: Value) -> Value:
        return self.integers.get(value) or self._integer(value, self._edge(name, value))


def _tolerated_noise(value: Value) -> float:
    """Errors at an image's positions partly average out later, so larger images may be rounded more coarsely."""
    sides = value.shape[1:3] if len(value.inferred_shape or ()) == 4 else ()
    return MAX_NOISE * math.sqrt(math.sqrt(math.prod(side or TYPICAL_SIDE for side in sides)))


def _is_narrow(layer: Node) -> bool:
    return layer.op == "CONV_2D" and (layer.inputs[1].shape[-1] or 0) < MIN_CHANNELS


def _like(value: Value, op: str, operands: Sequence[Value], attrs: dict[str, object] | None = None) -> Value:
    return Node(op, operands, [("float32", value.inferred_shape)], attrs, value.node.name).output


def _on_grid(
    op: str, operands: Sequence[Value], like: Value, grid: Grid | None, attrs: dict[str, object] | None = None
) -> Value:
    options = (attrs or {}) | {QUANTIZATION: grid}
    return Node(op, operands, [("int8", like.inferred_shape)], options, like.node.name).output
