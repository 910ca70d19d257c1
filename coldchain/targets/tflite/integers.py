"""A copy of a legalized graph with no float in it, for microcontrollers and NPUs.

An op that has no integer kernel, or a tensor that no grid holds, stays float, and the `integers` gate names it.
"""

import math

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Graph, Node, Value
from coldchain.quantization import rounding
from coldchain.quantization.quantizer import Quantizer
from coldchain.quantization.rounding import Storage
from coldchain.store.arrays import Array
from coldchain.targets.tflite import calibrating, tensors, trained
from coldchain.targets.tflite.builtins import LAYERS, MOVING, RESCALING, spelt
from coldchain.targets.tflite.calibrating import Range
from coldchain.targets.tflite.quantizing import FIXED_GRIDS, MAX_EDGE, MAX_RESCALING, IntegerCopy
from coldchain.targets.tflite.tensors import UNIT, Grid
from coldchain.targets.tflite.weights import Copy

# Ops whose results lie on their operand's grid, and ops that need all operands on the grid of their result.
KEEPING = {
    *MOVING,
    *spelt("BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE GATHER GATHER_ND PADV2 REDUCE_MAX REDUCE_MIN REVERSE_V2"),
    *spelt("SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V TILE UNPACK"),
}
JOINING = set(spelt("CONCATENATION DYNAMIC_UPDATE_SLICE MAXIMUM MINIMUM PACK SELECT_V2"))
JOINING |= set(spelt("RELU RELU6"))  # XNNPACK's clamp keeps the codes, whatever grid its result claims
COMPUTING = {*RESCALING, *spelt("ABS BATCH_MATMUL ELU EXP GELU LOG_SOFTMAX RSQRT SOFTMAX SUM")} - JOINING
READING = set(spelt("ARG_MAX ARG_MIN EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL SHAPE"))
IN_16_BITS = set(spelt("ADD MAXIMUM MEAN MUL RELU RESHAPE RSQRT SUB SUM"))
RESULT_GRIDS = FIXED_GRIDS | {
    "tfl.SOFTMAX": Grid(np.array([1 / 256], np.float32), -128),
    "tfl.LOG_SOFTMAX": Grid(np.array([1 / 16], np.float32), 127),
}
SILENT = Range(0, 1 / 256, 1)  # for a tensor that the examples leave at zero
MASKED_BY = 8.0  # softmax rounds a score this far below another to zero


class IntegerOnlyCopy(IntegerCopy):
    def __init__(self, quantizer: Quantizer, graph: Graph, integer_io: bool, has_int16: bool) -> None:
        super().__init__(quantizer, graph, integer_io)
        running = constants.split(graph)[0]
        self.ranges = calibrating.ranges(graph, quantizer.seen, tight=True, clips=quantizer.plan.clips)
        self.wide = _around_squares(running) if has_int16 else set()
        self.regridded: dict[tuple[Value, float, int, str], Value] = {}
        self._plan_grids(running)

    def _plan_grids(self, running: list[Node]) -> None:
        """What is only joined to others is computed on their common grid, and so is rounded once."""
        uses = self.original.readers(running)
        for node in running:
            if node.op == "tfl.SOFTMAX" and (masked := node.inputs[0]).op == "tfl.SELECT_V2" and masked in self.masks:
                scores = [self.ranges[x] for x in masked.node.inputs[1:] if x in self.ranges and x not in self.masks]
                if len(scores) == 1 and uses[masked] == 1:
                    self.ranges[masked] = Range(scores[0].low - MASKED_BY, scores[0].high, scores[0].typical)
                    self.masks.remove(masked)
        common: set[Value] = set()
        for node in reversed(running):
            if (node.op in JOINING or (node.op in MOVING and node.output in common)) and node.output in self.ranges:
                for x in (x for x in node.inputs if x in self.ranges and uses[x] == 1):
                    self.ranges[x] = self.ranges[node.output]
                    common.add(x)

    def _input(self, name: str, value: Value) -> Value:
        if self.integer_io and value.dtype == "uint8":  # with a scale, it needs no float to become int8
            pixels = Node("Placeholder", [], [("uint8", value.inferred_shape)], name=name)
            return self.plain.setdefault(value, tensors.encoded(pixels, UNIT))
        return super()._input(name, value)

    def _output(self, name: str, value: Value) -> Value:
        if not self.integer_io or value.dtype != "float32":
            return self._plain(value)
        return self._on(value, self._own(value) or self._edge(name, value))

    def _copy(self, node: Node) -> None:
        floats = [x for x in node.inputs if x.dtype == "float32"]
        results: list[Value] | None = None
        if node.op == "tfl.CAST" and node.output.dtype == "float32":
            results = self._cast(node)
        elif node.op == trained.OP:
            results = [self._on(node.inputs[0], self.trained[node.output])]
        elif floats and all(constants.is_constant(x) or self._own(x) for x in floats):
            results = self._layer(node) if node.op in LAYERS else self._without_weights(node, floats)
        if results is None:
            Copy._copy(self, node)
            return
        for old, new in zip(node.outputs, results, strict=True):
            (self.integers if old.dtype == "float32" else self.plain)[old] = new

    def _cast(self, node: Node) -> list[Value] | None:
        whole, seen = self._plain(node.inputs[0]), self.ranges.get(node.output)
        if whole.dtype == "uint8" and tensors.grid_of(whole):
            return _made(node, [whole], Grid(UNIT.scales, -128), op="tfl.QUANTIZE")
        if whole.dtype in ("bool", "int8", "int32") and seen and seen.reach < 128:
            return _made(node, [whole], UNIT)
        return None

    def _layer(self, node: Node) -> list[Value] | None:
        layout = LAYERS[node.op]
        x, weight, bias = node.inputs[layout.x], node.inputs[1], node.inputs[layout.bias :]
        taken, given = self._own(x), self._calibrated(node.output)
        if not (taken and given and all(map(constants.is_constant, [weight, *bias]))):
            return None
        offsets, least = self._bias_and_least_scales(node, taken, given)
        if not (rounded := self._weights(node, least)):
            return None
        products = rounded[1].ravel() * taken.scales
        operands = [*map(self._plain, node.inputs[:1]), rounded[0], x][: layout.bias] if layout.x else [x, rounded[0]]
        operands[layout.x] = self._on(x, taken)
        operands.append(tensors.small(np.rint(offsets / products), "int32", Grid(products)))
        return _made(node, operands, _no_finer_than(given, float(products.max())))

    def _weights(self, layer: Node, least: Array) -> tuple[Value, Array] | None:
        weight, storage = layer.inputs[1], Storage("int8", (LAYERS[layer.op].channel_axis,))
        planned = self._storage(layer, 1)
        if planned and (planned.dtype, planned.axes) == (storage.dtype, storage.axes):
            codes, scales = self._stored(weight, planned)
            return self._stored(weight, planned, least) if (scales.ravel() < least).any() else (codes, scales)
        array = constants.evaluate(weight)  # too small to be worth rounding, were floats allowed
        if not np.isfinite(array).all():
            return None
        layout = rounding.Layout(array.shape, storage.axes)
        rounded = rounding.by_channel(layout.matrix(array), layout, storage, least)
        grid = Grid(rounded.scales.ravel(), axis=storage.axes[0])
        return tensors.small(rounded.codes, "int8", grid, constants.label(weight)), rounded.scales

    def _without_weights(self, node: Node, floats: list[Value]) -> list[Value] | None:
        dtype = "int16" if node.outputs and node.output in self.wide else "int8"
        if node.op in KEEPING or node.op in READING:
            result = self._own(floats[0], dtype)
            grids = [result] * len(floats)
        elif node.op in JOINING:
            result = self._calibrated(node.output, dtype)
            grids = [result] * len(floats)
        elif node.op in COMPUTING:
            result = RESULT_GRIDS.get(node.op) or self._calibrated(node.output, dtype)
            grids = [self._own(x, dtype) for x in floats]
        else:
            return None
        if not result or not all(grids):
            return None
        taken = {x: grid for x, grid in zip(floats, grids, strict=True) if grid}
        if node.op in COMPUTING and node.op not in RESULT_GRIDS and dtype == "int8":
            steps = [float(taken[x].scales[0]) for x in floats]
            result = _no_finer_than(result, math.prod(steps) if "MUL" in node.op else max(steps))
            if node.op in ("tfl.ADD", "tfl.SUB"):
                taken = {x: _no_finer_than(grid, float(result.scales[0])) for x, grid in taken.items()}
        operands = [self._on(x, taken[x], dtype) if x in taken else self._plain(x) for x in node.inputs]
        options = {"potScaleInt16": False} if dtype == "int16" and node.op in ("tfl.ADD", "tfl.SUB") else {}
        return _made(node, operands, result, dtype, "", **options)

    def _own(self, value: Value, dtype: str = "int8") -> Grid | None:
        """The grid that a value has, or would get, in this type."""
        if constants.is_constant(value):
            array = constants.evaluate(value)
            seen = Range(float(array.min(initial=0)), float(array.max(initial=0)), 1)
            return _grid(seen, dtype) if seen.reach < MAX_EDGE else None
        present = self.integers.get(value)
        return tensors.grid_of(present) if present and present.dtype == dtype else self._calibrated(value, dtype)

    def _calibrated(self, value: Value, dtype: str = "int8") -> Grid | None:
        if value in self.trained and dtype == "int8":
            return self.trained[value]
        seen = self.ranges.get(value)
        return _grid(seen, dtype) if seen and value not in self.masks and seen.reach < MAX_EDGE else None

    def _on(self, value: Value, grid: Grid, dtype: str = "int8") -> Value:
        key = (value, float(grid.scales[0]), grid.zero_point, dtype)
        if constants.is_constant(value):
            codes = tensors.to_integers(constants.evaluate(value), key[1], grid.zero_point, dtype)
            return self.regridded.setdefault(key, tensors.small(codes, dtype, grid, constants.label(value)))
        present = self.integers.get(value) or self._plain(value)
        if (own := tensors.grid_of(present)) and (float(own.scales[0]), own.zero_point, present.dtype) == key[1:]:
            return present
        change = Node("tfl.QUANTIZE", [present], [(dtype, value.inferred_shape)], name=value.node.name)
        return self.regridded.setdefault(key, tensors.encoded(change, grid))


def _made(
    node: Node, operands: list[Value], grid: Grid, dtype: str = "int8", op: str = "", **more: bool
) -> list[Value]:
    made = Node(op or node.op, operands, [], node.attrs | more, node.name)
    made.outputs = [
        tensors.Encoded(made, old.index, dtype, old.inferred_shape, grid)
        if old.dtype == "float32"
        else Value(made, old.index, old.dtype, old.inferred_shape)
        for old in node.outputs
    ]
    return made.outputs


def _grid(seen: Range, dtype: str) -> Grid:
    seen = seen if seen.reach > 1 / MAX_EDGE**2 else SILENT
    return seen.grid if dtype == "int8" else Grid(np.array([seen.reach / 32767], np.float32))


def _no_finer_than(grid: Grid, step: float) -> Grid:
    """Kernels take only so large a ratio between scales."""
    return grid if step < MAX_RESCALING * grid.scales[0] else Grid(UNIT.scales * step / MAX_RESCALING, grid.zero_point)


def _around_squares(running: list[Node]) -> set[Value]:
    """Squaring squares the range too, so a normalization gets 16 bits from its squares until it meets other values."""
    wide: set[Value] = set()
    for node in running:
        varying = [x for x in node.inputs if not constants.is_constant(x)]
        is_square = node.op == "tfl.MUL" and node.inputs[0] is node.inputs[1]
        follows = all if node.op in ("tfl.ADD", "tfl.SUB") else any
        if node.op in IN_16_BITS and node.output.dtype == "float32" and varying:
            wide |= {node.output} if is_square or follows(x in wide for x in varying) else set()
    return wide
