"""Which weights may be rounded, along which axes, and the rounding itself. Every format shares this."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Model, Node, Value, in_order
from coldchain.records import digest_of
from coldchain.store.arrays import Array

MIN_SIZE = 1024
"""Tensors with fewer numbers stay in float: they save nothing worth their error."""
MIN_CHANNEL = 8
"""The fewest numbers that are worth a scale of their own."""
SENTINEL = 1e4
"""From this magnitude on, a number is taken for a mask or a padding value. BERT's masks are -1e4."""

CONVOLUTIONS = ("Conv2D", "Conv3D", "_FusedConv2D")
DEPTHWISE = ("DepthwiseConv2dNative", "FusedDepthwiseConv2dNative")
TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
PRODUCTS = ("MatMul", "_FusedMatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
# A small change in these ops' operands is a small change in their results, unlike in a comparison or a division.
TOLERANT = {
    *(*CONVOLUTIONS, *DEPTHWISE, *TRANSPOSED, *PRODUCTS, "Einsum", "AddV2", "Add", "Sub", "Mul"),
    *("GatherV2", "GatherNd", "SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"),
    *("Slice", "StridedSlice", "ConcatV2", "BroadcastTo", "Tile", "Reshape", "Transpose", "Shape"),
    *("While", "StatelessWhile", "If", "StatelessIf", "Case", "StatelessCase", "XlaCallModule"),
}


@dataclass(frozen=True)
class Weight:
    """A float32 constant that is large enough to round. Equal constants of several graphs are one weight."""

    name: str  # unique, and the same on every call
    value: Value
    axes: tuple[int, ...]  # each position along these is a channel with its own scale

    @property
    def nbytes(self) -> int:
        return 4 * (self.value.size or 0)


@dataclass(frozen=True)
class Rounded:
    """Stands for `codes * scale + offset`. The last two are float32 and broadcast against `codes`."""

    codes: Array
    scale: Array
    offset: Array | None = None

    def widened(self) -> Array:
        array: Array = self.codes * self.scale
        if self.offset is not None:
            array += self.offset
        return array


def channel_axes(consumer: Node, position: int) -> tuple[int, ...] | None:
    """The axes of an operand that the consumer never sums over, or along which it picks. None: do not round."""
    if consumer.op not in TOLERANT:
        return None
    last = consumer.inputs[position].rank - 1
    if consumer.op in PRODUCTS and position < 2:
        flags = ("transpose_b", "adj_y") if position else ("transpose_a", "adj_x")
        flipped = any(consumer.attrs.get(flag) for flag in flags)
        return (*range(last - 1), last if flipped != bool(position) else last - 1)
    if consumer.op in DEPTHWISE:
        return (last - 1, last)
    if consumer.op in TRANSPOSED:
        return (last - 1,)
    picked: tuple[int, ...] = ()
    if consumer.op == "GatherV2":
        picked = ((constants.integers(consumer.inputs[2]) or [0])[0] % (last + 1),)
    elif consumer.op == "GatherNd":
        picked = tuple(range((consumer.inputs[1].inferred_shape or (1,))[-1] or 1))
    elif consumer.op.endswith("While") and last > 1:
        picked = (0,)
    # What is picked is a row of an embedding, or a matrix out of the stacked layers of a scan.
    return picked if picked and len(picked) >= last else tuple(sorted({*picked, last}))


def weights(model: Model, axes_of: Callable[[Node, int], tuple[int, ...] | None] = channel_axes) -> dict[Value, Weight]:
    """The constants of `constants.split` that may be rounded, functions included. No weight is read here."""
    uses: dict[str, list[tuple[Value, Node | None, int]]] = defaultdict(list)
    for graph in (graph for entry in model.entries.values() for graph in entry.graphs()):
        running, used = constants.split(graph)
        keys = {value: identity(value) for value in used if _is_large_matrix(value)}
        operands = [(value, node, at) for node in running for at, value in enumerate(node.inputs)]
        for value, consumer, at in [*operands, *((value, None, 0) for value in graph.outputs.values())]:
            if value in keys:
                uses[keys[value]].append((value, consumer, at))

    found: dict[Value, Weight] = {}
    taken: Counter[str] = Counter()
    for places in uses.values():
        choices = [axes for _, node, at in places if node and (axes := axes_of(node, at)) is not None]
        if len(choices) == len(places):
            value = places[0][0]
            label = constants.label(value) or "constant"
            taken[label] += 1
            name = label if taken[label] == 1 else f"{label}#{taken[label]}"
            weight = Weight(name, value, _worth_scaling(value, choices[0]))
            found |= {same: weight for same, _, _ in places}
    return found


def identity(value: Value) -> str:
    """Equal for constants that are made in the same way from the same tensors. No large tensor is read."""
    keys: dict[Node, str] = {}
    for node in in_order([value.node]):
        attrs = {"value": _content(node.attrs["value"])} if node.op == "Const" else sorted(node.attrs.items())
        operands = [keys[operand.node] for operand in node.inputs]
        keys[node] = digest_of(node.op, node.output.dtype, node.output.inferred_shape, attrs, operands)
    return keys[value.node]


def has_sentinels(array: Array) -> bool:
    """Whether it holds an infinity, a NaN or a huge number. One such value would flatten its whole channel."""
    return not (array.min(initial=0) > -SENTINEL and array.max(initial=0) < SENTINEL)


def symmetric(array: Array, axes: tuple[int, ...]) -> Rounded:
    """As int8 from -127 to 127. Zero stays zero."""
    low, high = _ranges(array, axes)
    scale = _usable(np.maximum(high, -low) / 127)
    return Rounded(_codes(array / scale, -127, 127, "int8"), scale)


def asymmetric(array: Array, axes: tuple[int, ...], dtype: str = "uint8") -> Rounded:
    """As uint8 or uint16 over each channel's own range. Zero stays zero, so padding and pruning survive."""
    top = int(np.iinfo(dtype).max)
    low, high = _ranges(array, axes)
    scale = _usable((high - low) / top)
    zero = np.rint(-low / scale)
    steps = array / scale
    steps += zero
    return Rounded(_codes(steps, 0, top, dtype), scale, -(zero * scale))


def to_float16(array: Array) -> Array | None:
    """None where float16 would turn a finite number into an infinity, or flush the tensor towards zero."""
    with np.errstate(over="ignore"):
        half = array.astype(np.float16)
    largest = max(array.max(initial=0), -array.min(initial=0))
    if not math.isfinite(largest):
        largest = np.abs(array[np.isfinite(array)]).max(initial=0)
    limits = np.finfo(np.float16)
    return half if largest == 0 or float(limits.smallest_normal) <= largest <= float(limits.max) else None


def relative_error(array: Array, rounded: Array) -> float:
    """`norm(rounded - array) / norm(array)` over the finite numbers."""
    with np.errstate(invalid="ignore"):
        difference = np.subtract(rounded, array, dtype=np.float32)
    size = float(np.linalg.norm(array))
    if not math.isfinite(size):
        finite = np.isfinite(array)
        difference, size = difference[finite], float(np.linalg.norm(array[finite].astype(np.float64)))
    return float(np.linalg.norm(difference)) / (size or 1.0)


def _is_large_matrix(value: Value) -> bool:
    """Vectors are biases and norms' scales, which are sensitive for their size."""
    size = value.size or 0
    return value.dtype == "float32" and size >= MIN_SIZE and size not in value.shape


def _worth_scaling(value: Value, axes: tuple[int, ...]) -> tuple[int, ...]:
    while axes and math.prod(value.shape[axis] or 1 for axis in axes) * MIN_CHANNEL > (value.size or 0):
        axes = axes[1:]
    return axes


def _content(array: Array) -> str:
    return hashlib.sha256(repr(array.tolist()).encode() if array.dtype == object else array.tobytes()).hexdigest()


def _ranges(array: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Each channel's least and greatest number, widened to include zero."""
    others = tuple(axis for axis in range(array.ndim) if axis not in axes)
    return array.min(others, keepdims=True, initial=0), array.max(others, keepdims=True, initial=0)


def _usable(scale: Array) -> Array:
    """Runtimes flush denormal numbers to zero, and an all-zero channel must not be divided by its range."""
    return np.maximum(scale, np.finfo(np.float32).smallest_normal, dtype=np.float32)


def _codes(steps: Array, low: int, high: int, dtype: str) -> Array:
    codes: Array = np.clip(np.rint(steps, out=steps), low, high, out=steps).astype(dtype, order="C")
    return codes
