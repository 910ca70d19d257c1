"""Which constants may be rounded, and how the graph uses each."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from coldchain.core.records import digest_of
from coldchain.graph import constants
from coldchain.graph.ir import Model, Node, Value, in_order
from coldchain.store.arrays import Array

MIN_SIZE = 1024
"""Tensors with fewer numbers stay in float: they save nothing worth their error."""
MIN_CHANNEL = 8
"""The fewest numbers that are worth a scale of their own."""


@dataclass(frozen=True)
class Operator:
    """An op whose results change a little when its operands do, unlike a comparison or a division."""

    kind: Literal["layer", "product", "gather", "gather_nd", "loop", "sum", "multiple", "reshape", "slice", "other"]
    kernel: str = ""  # the axes of a layer's operand 1: o(utput), i(nput) and w(indow)
    x: int = 0  # the position of a layer's input


Operators = Mapping[str, Operator]


def each(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


TENSORFLOW: Operators = {
    **each("Conv2D _FusedConv2D", Operator("layer", "wwio")),
    **each("DepthwiseConv2dNative FusedDepthwiseConv2dNative", Operator("layer", "wwoo")),
    **each("Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput", Operator("layer", "iioi", x=2)),
    "Conv3D": Operator("layer", "wwwio"),
    "Conv3DBackpropInputV2": Operator("layer", "iiioi", x=2),
    **each("MatMul _FusedMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", Operator("product")),
    "GatherV2": Operator("gather"),
    "GatherNd": Operator("gather_nd"),
    **each("While StatelessWhile", Operator("loop")),
    **each("AddV2 Add Sub", Operator("sum")),
    "Mul": Operator("multiple"),
    **each("Reshape Squeeze", Operator("reshape")),
    **each("Slice StridedSlice", Operator("slice")),
    **each("Einsum SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", Operator("other")),
    **each("ConcatV2 BroadcastTo Tile Transpose Shape", Operator("other")),
    **each("If StatelessIf Case StatelessCase XlaCallModule", Operator("other")),
}


@dataclass(frozen=True)
class Use:
    """A weight as one node's operand."""

    node: Node
    axes: tuple[int, ...]  # each position along these is a channel with its own scale
    window: tuple[int, ...] = ()  # the axes that meet neighbouring pixels
    x: int | None = None  # in a dense layer or a plain convolution, the position of the operand that it multiplies
    flipped: bool = False  # that operand has a vector in each column, not each row
    is_lookup: bool = False  # of whole rows

    @property
    def dilations(self) -> tuple[int, ...]:
        attrs = self.node.attrs
        spelt_out = (attrs.get("dilationHFactor", 1), attrs.get("dilationWFactor", 1))
        return tuple(attrs["dilations"][1:3]) if attrs.get("dilations") else spelt_out

    @property
    def can_rotate(self) -> bool:
        """Reshaping by sizes that are read at run time would take a layer off the runtime's fast path."""
        return self.x is None or self.node.inputs[self.x].shape.count(None) <= 1


@dataclass(frozen=True, eq=False)
class Weight:
    """A float32 constant that is large enough to round. Equal constants of several graphs are one weight."""

    name: str  # unique, and the same on every call
    value: Value
    uses: tuple[Use, ...]  # layers first

    @property
    def nbytes(self) -> int:
        return 4 * (self.value.size or 0)

    @property
    def axes(self) -> tuple[int, ...]:
        return self.uses[0].axes

    @property
    def is_looked_up(self) -> bool:
        return any(use.is_lookup for use in self.uses)

    @property
    def inputs(self) -> int | None:
        """How long the vectors are that it multiplies or holds, if every use agrees on where they lie."""
        first = self.uses[0]
        if all(
            (use.x is not None or use.is_lookup) and (use.axes, use.window) == (first.axes, first.window)
            for use in self.uses
        ):
            return next(size for axis, size in enumerate(self.value.shape) if axis not in (*first.axes, *first.window))
        return None


def use_of(node: Node, position: int, operators: Operators) -> Use | None:
    """None if the operand must stay exact."""
    if node.op not in operators:
        return None
    operator, weight = operators[node.op], node.inputs[position]
    axes = channel_axes(node, position, operator)
    while axes[1:] and math.prod(weight.shape[axis] or 1 for axis in axes) * MIN_CHANNEL > (weight.size or 0):
        axes = axes[1:]
    use = Use(node, axes, _axes_named("w", operator) if position == 1 else ())
    if operator.kind.startswith("gather"):
        batched = node.attrs.get("batch_dims") or node.attrs.get("batchDims")
        whole_rows = weight.rank == 2 and node.output.inferred_shape and node.output.shape[-1] == weight.shape[1]
        return replace(use, is_lookup=bool(whole_rows and axes == (0,) and not position and not batched))
    if operator.kind == "product" and position < 2 and weight.rank == 2:
        x, flipped, summed = 1 - position, _is_transposed(node, 1 - position) == bool(position), 1 - axes[0]
    elif operator.kernel in ("oi", "owwi", "wwio") and position == 1 and node.attrs.get("data_format") != "NCHW":
        x, flipped, summed = operator.x, False, operator.kernel.index("i")
    else:
        return use
    vectors = node.inputs[x]
    fits = vectors.inferred_shape and vectors.shape[-1 - flipped] == weight.shape[summed]
    return replace(use, x=x, flipped=flipped) if fits and not constants.is_constant(vectors) else use


def channel_axes(node: Node, position: int, operator: Operator) -> tuple[int, ...]:
    """The axes of an operand that the node never sums over, or along which it picks."""
    last = node.inputs[position].rank - 1
    if operator.kind == "product" and position < 2:
        return (*range(last - 1), last if _is_transposed(node, position) != bool(position) else last - 1)
    if operator.kind == "layer" and position == 1:
        return _axes_named("o", operator)
    picked: tuple[int, ...] = ()
    if operator.kind == "gather":
        axis = node.attrs["axis"] if "axis" in node.attrs else (constants.integers(node.inputs[2]) or [0])[0]
        picked = (axis % (last + 1),)
    elif operator.kind == "gather_nd":
        picked = tuple(range((node.inputs[1].inferred_shape or (1,))[-1] or 1))
    elif operator.kind == "loop" and last > 1:
        picked = (0,)
    # What is picked is a row of an embedding, or a matrix out of the stacked layers of a scan.
    return picked if picked and len(picked) >= last else tuple(sorted({*picked, last}))


def find(model: Model, operators: Operators = TENSORFLOW) -> dict[Value, Weight]:
    """The constants of `constants.split` that may be rounded, functions included. No weight is read here."""
    places: dict[str, list[tuple[Value, Use | None]]] = defaultdict(list)
    for graph in (graph for entry in model.entries.values() for graph in entry.graphs()):
        running, used = constants.split(graph)
        keys = {value: identity(value) for value in used if _is_large_matrix(value)}
        operands = [(value, node, at) for node in running for at, value in enumerate(node.inputs)]
        for value, node, at in [*operands, *((value, None, 0) for value in graph.outputs.values())]:
            if value in keys:
                places[keys[value]].append((value, use_of(node, at, operators) if node else None))

    found: dict[Value, Weight] = {}
    taken: Counter[str] = Counter()
    for same in places.values():
        if len(uses := tuple(use for _, use in same if use)) == len(same):
            uses = tuple(sorted(uses, key=lambda use: operators[use.node.op].kind not in ("layer", "product")))
            label = constants.label(same[0][0]) or "constant"
            taken[label] += 1
            weight = Weight(label if taken[label] == 1 else f"{label}#{taken[label]}", same[0][0], uses)
            found |= {value: weight for value, _ in same}
    return found


def tied_tables(model: Model) -> Callable[[Value], Value | None]:
    """Gives, for the right side of a product, the embedding table that it is the transpose of."""
    looked_up = (node.inputs[0] for node in model.all_nodes() if node.op in ("GatherV2", "GatherNd"))
    tables = {identity(table) for table in looked_up if constants.is_constant(table) and _is_large_matrix(table)}

    def table_of(right: Value) -> Value | None:
        is_transposed = right.op == "Transpose" and constants.is_constant(right)
        return right.node.inputs[0] if is_transposed and identity(right.node.inputs[0]) in tables else None

    return table_of


def identity(value: Value) -> str:
    """Equal for constants that are made in the same way from the same tensors. No large tensor is read."""
    keys: dict[Node, str] = {}
    for node in in_order([value.node]):
        attrs = {"value": _content(node.attrs["value"])} if node.op == "Const" else sorted(node.attrs.items())
        operands = [keys[operand.node] for operand in node.inputs]
        keys[node] = digest_of(node.op, node.output.dtype, node.output.inferred_shape, attrs, operands)
    return keys[value.node]


def _axes_named(letter: str, operator: Operator) -> tuple[int, ...]:
    return tuple(axis for axis, name in enumerate(operator.kernel) if name == letter)


def _is_transposed(product: Node, position: int) -> bool:
    flags = ("transpose_b", "adj_y", "adjY") if position else ("transpose_a", "adj_x", "adjX")
    return any(product.attrs.get(flag) for flag in flags)


def _is_large_matrix(value: Value) -> bool:
    """Vectors are biases and norms' scales, which are sensitive for their size."""
    size = value.size or 0
    return value.dtype == "float32" and size >= MIN_SIZE and size not in value.shape


def _content(array: Array) -> str:
    return hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).hexdigest()
