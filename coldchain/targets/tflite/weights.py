"""A copy of a legalized graph with its weights in fewer bits.

A layer with int8 weights runs with dynamic ranges where that is safe: the runtime rounds its float input by the
range that it has on each call. Any other weight is widened before a float op.
"""

import hashlib
import math
from collections.abc import Set

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.graph.rewrites.pointwise import MANY_ROWS
from coldchain.quantization.compensating import BLOCK
from coldchain.quantization.quantizer import Quantizer
from coldchain.quantization.rounding import FLOAT16, Storage
from coldchain.quantization.weights import Operator, Operators, Use, Weight, each
from coldchain.store.arrays import Array
from coldchain.targets.tflite import hazards, tensors, unfolding
from coldchain.targets.tflite.builtins import spelt, type_code
from coldchain.targets.tflite.tensors import UNIT, Grid, like, on_grid

# A weight that is only added or multiplied in is no larger than an activation, and its errors do not average out.
HALF_ONLY = spelt("ADD SUB MUL CONCATENATION BROADCAST_TO TILE RESHAPE SQUEEZE TRANSPOSE")
OPERATORS: Operators = {
    "tfl.CONV_2D": Operator("layer", "owwi"),
    "tfl.DEPTHWISE_CONV_2D": Operator("layer", "iwwo"),
    "tfl.FULLY_CONNECTED": Operator("layer", "oi"),
    "tfl.TRANSPOSE_CONV": Operator("layer", "oiii", x=2),
    "tfl.CONV_3D": Operator("layer", "wwwio"),
    "tfl.CONV_3D_TRANSPOSE": Operator("layer", "iiioi", x=2),
    "tfl.BATCH_MATMUL": Operator("product"),
    "tfl.GATHER": Operator("gather"),
    **each("tfl.ADD tfl.SUB", Operator("sum")),
    "tfl.MUL": Operator("multiple"),
    **each("tfl.RESHAPE tfl.SQUEEZE", Operator("reshape")),
    **each("tfl.SLICE tfl.STRIDED_SLICE", Operator("slice")),
    **each("tfl.GATHER_ND tfl.CONCATENATION tfl.BROADCAST_TO tfl.TILE tfl.TRANSPOSE", Operator("other")),
}
DYNAMIC_OPTIONS: dict[str, dict[str, object]] = {
    "tfl.FULLY_CONNECTED": {"asymmetricQuantizeInputs": True},
    "tfl.CONV_2D": {},
}
MIN_CHANNELS = 8  # integer convolutions work on this many inputs at a time, so an image's three are faster in float
MOST_PRODUCTS_IN_FLOAT = 64 * 64
MIN_ROW = 128  # in EMBEDDING_LOOKUP's table, each row's zero point takes 8 bytes
SCALE_BYTES = 5  # a channel's scale, and its share of the zero points that tensors have in common


def ladder(weight: Weight, masks: Set[Value], has_blocks: bool) -> list[Storage]:
    """The types that a weight can have."""
    first, shape = weight.uses[0], weight.value.fixed_shape or ()
    if all(use.node.op in HALF_ONLY or _is_layers_input(weight, use) for use in weight.uses):
        return [FLOAT16]
    # The file has scales along one axis. A lookup applies its own.
    axes = weight.axes if all(_is_row_lookup(use.node) for use in weight.uses) else weight.axes[-1:]
    dynamic = _can_be_dynamic(first.node, masks)
    wider = [Storage("int8", axes, scale_bytes=SCALE_BYTES, rounds_inputs=dynamic), FLOAT16]
    if not weight.inputs or not all(use.is_lookup or _can_be_dense(use.node, masks) for use in weight.uses):
        return wider
    if not weight.is_looked_up and not weight.inputs % 2:
        wider.insert(0, Storage("int4", axes, scale_bytes=SCALE_BYTES, rounds_inputs=True))
    if has_blocks and len(shape) == 2 and not shape[1] % BLOCK:
        # A table that is only looked up is large for what its errors do, so it gets fewer scales.
        sparing = all(use.is_lookup for use in weight.uses) and shape[1] >= MIN_ROW and not shape[1] % (2 * BLOCK)
        return [Storage("int4", axes, block=BLOCK * (1 + sparing), scale_bytes=2, rounds_inputs=dynamic), *wider]
    return wider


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
        return self.quantizer.storage(weight, noise) if weight else None

    def _relaxed(self, layer: Node) -> int:
        weight = self.quantizer.weights.get(layer.inputs[1])
        return self.quantizer.plan.relaxed.get(weight.name, 0) if weight else 0

    def _stored(
        self, value: Value, storage: Storage, least: Array | None = None, grid: Grid | None = None
    ) -> tuple[Value, Array]:
        """A weight's codes and its scales. Unless `grid` says otherwise, the file has those beside the codes."""
        weight = self.quantizer.weights[value]
        scales = self.quantizer.rounded(weight, storage, least).scales
        key = (weight.name, storage, hashlib.sha256(scales.tobytes()).digest())
        if storage.block:
            blocks = tensors.stored(
                ops.placeholder("float16", scales.shape, "scales"),
                "float16",
                (*key, "scales"),
                lambda: self.quantizer.rounded(weight, storage).scales,
                None,
            )
            grid = Grid(UNIT.scales, block=storage.block, block_scales=blocks)
        grid = grid or (Grid(scales.ravel(), axis=storage.axes[-1]) if storage.axes else None)
        codes = tensors.stored(
            value, storage.dtype, key, lambda: self.quantizer.rounded(weight, storage, least).codes, grid
        )
        return codes, scales

    def _dynamic_layer(self, node: Node) -> Value | None:
        storage = self._storage(node, 1) if _can_be_dynamic(node, self.masks) else None
        if not storage or storage.axes != (0,) or (storage.bits == 8 and self._relaxed(node) > 1):
            return None
        x, weight, *bias = node.inputs
        operands = [self._plain(x), self._stored(weight, storage)[0], *map(self._plain, bias)]
        if storage.bits == 4 and node.op == "tfl.CONV_2D":
            return unfolding.as_dense(node, operands, DYNAMIC_OPTIONS["tfl.FULLY_CONNECTED"])
        return like(node.output, node.op, operands, node.attrs | DYNAMIC_OPTIONS[node.op])

    def _lookup(self, node: Node) -> Value | None:
        """Only the rows that are looked up are widened, each by its own scale."""
        storage = self._storage(node, 0) if _is_row_lookup(node) else None
        if not storage or storage == FLOAT16:
            return None
        table, indices, axis = node.inputs[0], self._plain(node.inputs[1]), node.attrs["axis"] % node.inputs[0].rank
        if storage.block or (table.rank == 2 and storage.axes == (axis,) == (0,) and (table.shape[1] or 0) >= MIN_ROW):
            return embedding_lookup(node.output, self._stored(table, storage)[0], indices)
        codes, scales = self._stored(table, storage, grid=UNIT)
        rows = on_grid("tfl.GATHER", [codes, indices], node.output, UNIT, node.attrs)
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


def embedding_lookup(result: Value, table: Value, indices: Value) -> Value:
    """EMBEDDING_LOOKUP takes a vector of int32."""
    width = table.shape[1] or 0
    ids = ops.emit("tfl.RESHAPE", [indices, ops.vector([-1])], indices.dtype, (indices.size,))
    ids = ids if ids.dtype == "int32" else ops.emit("tfl.CAST", [ids], "int32", ids.shape)
    rows = ops.emit("tfl.EMBEDDING_LOOKUP", [ids, table], "float32", (indices.size, width))
    if result.shape.count(None) <= 1:
        return like(result, "tfl.RESHAPE", [rows, ops.vector([-1 if size is None else size for size in result.shape])])
    leading = ops.emit("tfl.SHAPE", [indices], "int32", (indices.rank,), outType=type_code("int32"))
    shape = ops.emit("tfl.CONCATENATION", [leading, ops.vector([width])], "int32", (result.rank,), axis=0)
    return like(result, "tfl.RESHAPE", [rows, shape])


def _can_be_dynamic(node: Node, masks: Set[Value]) -> bool:
    if node.op not in DYNAMIC_OPTIONS or node.inputs[0] in masks or constants.is_constant(node.inputs[0]):
        return False
    return (node.inputs[0].inferred_shape or ())[-1:] == node.inputs[1].shape[-1:] and not (
        is_narrow(node) or _is_slight(node)
    )


def _can_be_dense(node: Node, masks: Set[Value]) -> bool:
    """XNNPACK has 4-bit kernels for dense layers only."""
    return _can_be_dynamic(node, masks) and (node.op != "tfl.CONV_2D" or unfolding.is_possible(node))


def _is_layers_input(weight: Weight, use: Use) -> bool:
    return OPERATORS[use.node.op].kind == "layer" and use.node.inputs[1].shape != weight.value.shape


def is_narrow(layer: Node) -> bool:
    return layer.op == "tfl.CONV_2D" and (layer.inputs[1].shape[-1] or 0) < MIN_CHANNELS


def _is_slight(layer: Node) -> bool:
    """Rounding each of many short rows takes longer than integers save on so few products."""
    rows = math.prod(size or 1 for size in (layer.output.inferred_shape or ())[:-1])
    return rows >= MANY_ROWS and (layer.inputs[1].size or 0) <= MOST_PRODUCTS_IN_FLOAT


def _is_row_lookup(node: Node) -> bool:
    return node.op == "tfl.GATHER" and not node.attrs["batchDims"]
