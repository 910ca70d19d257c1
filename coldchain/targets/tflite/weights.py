"""A copy of a legalized graph with its weights in fewer bits.

A layer with int8 weights runs with dynamic ranges where that is safe: the runtime rounds its float input by the
range that it has on each call. Any other weight is widened before a float op.
"""

from collections.abc import Sequence

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.quantization.quantizer import Quantizer
from coldchain.quantization.rounding import FLOAT16, Storage
from coldchain.quantization.weights import Operator, Operators, each, use_of
from coldchain.store.arrays import Array
from coldchain.targets.tflite import hazards, tensors
from coldchain.targets.tflite.tensors import Grid

# A weight that is only added or multiplied in is no larger than an activation, and its errors do not average out.
HALF_ONLY = "ADD SUB MUL CONCATENATION BROADCAST_TO TILE RESHAPE TRANSPOSE"
OPERATORS: Operators = {
    "tfl.CONV_2D": Operator("layer", "owwi"),
    "tfl.DEPTHWISE_CONV_2D": Operator("layer", "iwwo"),
    "tfl.FULLY_CONNECTED": Operator("layer", "oi"),
    "tfl.TRANSPOSE_CONV": Operator("layer", "oiii", x=2),
    "tfl.CONV_3D": Operator("layer", "wwwio"),
    "tfl.CONV_3D_TRANSPOSE": Operator("layer", "iiioi", x=2),
    "tfl.BATCH_MATMUL": Operator("product"),
    "tfl.GATHER": Operator("gather"),
    **each(f"GATHER_ND SLICE STRIDED_SLICE {HALF_ONLY}", Operator("other")),
}
DYNAMIC_OPTIONS: dict[str, dict[str, object]] = {
    "tfl.FULLY_CONNECTED": {"asymmetricQuantizeInputs": True},
    "tfl.CONV_2D": {},
}
MIN_CHANNELS = 8  # integer convolutions work on this many inputs at a time, so an image's three are faster in float


class Copy:
    def __init__(self, quantizer: Quantizer, graph: Graph) -> None:
        self.quantizer = quantizer
        self.original = graph
        self.masks = hazards.masks(graph) if quantizer.plan.mode != "float16" else set()
        self.plain: dict[Value, Value] = {}
        self.widened: dict[tuple[Value, Storage], Value] = {}

    def build(self) -> Graph:
        inputs = {name: self._input(name, value) for name, value in self.original.inputs.items()}
        for node in constants.split(self.original)[0]:
            if node.op != "Placeholder":
                self._copy(node)
        outputs = {name: self._output(name, value) for name, value in self.original.outputs.items()}
        return Graph(inputs, outputs, [self._plain(node.output).node for node in self.original.effects])

    def _input(self, name: str, value: Value) -> Value:
        return self.plain.setdefault(value, ops.placeholder(value.dtype, value.inferred_shape, name))

    def _output(self, name: str, value: Value) -> Value:
        return self._plain(value)

    def _plain(self, value: Value) -> Value:
        return self.plain.get(value, value)  # what is not there is a constant

    def _copy(self, node: Node) -> None:
        if result := self._dynamic_layer(node) or self._lookup(node):
            self.plain[node.output] = result
            return
        attrs = {
            name: Copy(self.quantizer, attr).build() if isinstance(attr, Graph) else attr
            for name, attr in node.attrs.items()
        }
        inputs = [self._operand(node, position) for position in range(len(node.inputs))]
        copy = Node(node.op, inputs, [(out.dtype, out.inferred_shape) for out in node.outputs], attrs, node.name)
        self.plain.update(zip(node.outputs, copy.outputs, strict=True))

    def _storage(self, node: Node, position: int, noise: float = 0.0) -> Storage | None:
        """How an operand is stored, if it is a weight in fewer bits."""
        weight = self.quantizer.weights.get(node.inputs[position])
        if not weight or not (use := use_of(node, position, OPERATORS)):
            return None
        axes = use.axes if _is_row_lookup(node) else use.axes[-1:]  # the file has scales along one axis
        is_input = OPERATORS[node.op].kind == "layer" and position != 1
        half_only = self.quantizer.plan.mode == "float16" or node.op in HALF_ONLY.split() or is_input
        return self.quantizer.choose(weight, [FLOAT16] if half_only else [Storage("int8", axes), FLOAT16], noise)

    def _stored(
        self, value: Value, storage: Storage, least: Array | None = None, grid: Grid | None = None
    ) -> tuple[Value, Array]:
        """A weight's codes and its scales. Unless `grid` says otherwise, the file has those beside the codes."""
        weight = self.quantizer.weights[value]

        def read() -> tuple[Array, Array]:
            rounded = self.quantizer.rounded(weight, storage, least)
            assert rounded
            return rounded.codes, rounded.scales

        scales = read()[1]
        grid = grid or (Grid(scales.ravel(), axis=storage.axes[-1]) if storage.axes else None)
        key = (weight.name, storage, scales.tobytes())
        return tensors.stored(value, storage.dtype, key, lambda: read()[0], grid), scales

    def _dynamic_layer(self, node: Node) -> Value | None:
        if node.op not in DYNAMIC_OPTIONS or node.inputs[0] in self.masks or constants.is_constant(node.inputs[0]):
            return None
        (x, weight, *bias), storage = node.inputs, self._storage(node, 1)
        if not storage or storage == FLOAT16 or x.shape[-1] != weight.shape[-1] or is_narrow(node):
            return None
        operands = [self._plain(x), self._stored(weight, storage)[0], *map(self._plain, bias)]
        return like(node.output, node.op, operands, node.attrs | DYNAMIC_OPTIONS[node.op])

    def _lookup(self, node: Node) -> Value | None:
        """Only the rows that are looked up are widened, each by its own scale."""
        storage = self._storage(node, 0) if _is_row_lookup(node) else None
        if not storage or storage == FLOAT16:
            return None
        table, indices, axis = node.inputs[0], self._plain(node.inputs[1]), node.attrs["axis"] % node.inputs[0].rank
        unit = Grid(np.ones(1, np.float32))
        codes, scales = self._stored(table, storage, grid=unit)
        rows = on_grid("tfl.GATHER", [codes, indices], node.output, unit, node.attrs)
        if scales.shape[axis] == 1:
            picked = tensors.small(scales.reshape(scales.shape[axis + 1 :]), "float32")
        else:
            shape = (*scales.shape[:axis], *indices.shape, *scales.shape[axis + 1 :])
            picked = ops.emit("tfl.GATHER", [tensors.small(scales, "float32"), indices], "float32", shape, **node.attrs)
        return like(node.output, "tfl.MUL", [like(node.output, "tfl.DEQUANTIZE", [rows]), picked])

    def _operand(self, node: Node, position: int) -> Value:
        weight, storage = node.inputs[position], self._storage(node, position)
        if not storage:
            return self._plain(weight)
        if (weight, storage) not in self.widened:
            self.widened[weight, storage] = like(weight, "tfl.DEQUANTIZE", [self._stored(weight, storage)[0]])
        return self.widened[weight, storage]


def is_narrow(layer: Node) -> bool:
    return layer.op == "tfl.CONV_2D" and (layer.inputs[1].shape[-1] or 0) < MIN_CHANNELS


def like(value: Value, op: str, operands: Sequence[Value], attrs: dict[str, object] | None = None) -> Value:
    return Node(op, operands, [("float32", value.inferred_shape)], attrs, value.node.name).output


def on_grid(
    op: str, operands: Sequence[Value], like: Value, grid: Grid | None, attrs: dict[str, object] | None = None
) -> Value:
    return tensors.encoded(Node(op, operands, [("int8", like.inferred_shape)], attrs, like.node.name), grid)


def _is_row_lookup(node: Node) -> bool:
    return node.op == "tfl.GATHER" and not node.attrs["batchDims"]
