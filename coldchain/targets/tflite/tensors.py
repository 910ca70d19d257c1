"""What a tensor carries beside its type and shape: a constant's bytes, and the meaning of a quantized integer."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Shape, Value
from coldchain.quantization.weights import identity
from coldchain.store.arrays import Array, in_rows

STORED = "Stored"
"""The op of a constant that is read while it is written."""
BLOCK_ELEMENTS = 2**17


@dataclass(frozen=True, eq=False)
class Grid:
    """real = scale * (integer - zero_point), with one scale, or one for each index along `axis`."""

    scales: Array
    zero_point: int = 0
    axis: int = 0
    block: int = 0  # if so many numbers along the last axis share a scale, those are in `block_scales`
    block_scales: Value | None = None

    @property
    def zero_points(self) -> Array:
        return np.full(len(self.scales), self.zero_point, np.int64)


UNIT = Grid(np.ones(1, np.float32))


@dataclass(frozen=True)
class Payload:
    """Payloads with equal keys have equal bytes, and share a buffer."""

    key: Hashable
    size: int
    chunks: Callable[[], Iterator[bytes | memoryview]]


@dataclass(eq=False, repr=False)
class Encoded(Value):
    """A result whose integers have a meaning, or a `Stored` constant with its bytes."""

    grid: Grid | None = None
    payload: Payload | None = None


def encoded(node: Node, grid: Grid | None, payload: Payload | None = None) -> Value:
    """The result of a node that nothing uses yet."""
    node.outputs = [Encoded(node, 0, node.output.dtype, node.output.inferred_shape, grid, payload)]
    return node.output


def grid_of(value: Value) -> Grid | None:
    return value.grid if isinstance(value, Encoded) else None


def payload_of(value: Value) -> Payload | None:
    if isinstance(value, Encoded) and value.payload:
        return value.payload
    if not constants.is_constant(value):
        return None
    if value.dtype == "string":
        data = _packed_strings(constants.evaluate(value))
        return Payload(data, len(data), lambda: iter([data]))
    return _payload(value, value.dtype, identity(value), lambda: constants.evaluate(value))


def stored(source: Value, dtype: str, key: Hashable, read: Callable[[], Array], grid: Grid | None) -> Value:
    """A constant in another type, which is read only as it is written."""
    node = Node(STORED, [], [(dtype, source.shape)], name=label(source))
    return encoded(node, grid, _payload(source, dtype, key, read))


def twin(constant: Value, shape: Shape, grid: Grid | None) -> Value:
    """The same bytes, in another shape or with another meaning."""
    return encoded(Node(STORED, [], [(constant.dtype, shape)], name=constant.node.name), grid, payload_of(constant))


def label(value: Value) -> str:
    return constants.label(value) if constants.is_constant(value) else value.node.name


def like(value: Value, op: str, operands: Sequence[Value], attrs: dict[str, object] | None = None) -> Value:
    return Node(op, operands, [("float32", value.inferred_shape)], attrs, value.node.name).output


def on_grid(
    op: str, operands: Sequence[Value], like: Value, grid: Grid | None, attrs: dict[str, object] | None = None
) -> Value:
    return encoded(Node(op, operands, [("int8", like.inferred_shape)], attrs, like.node.name), grid)


def small(array: Array, dtype: str, grid: Grid | None = None, name: str = "") -> Value:
    """A constant that is made while writing, such as a bias or scales. It never goes to the store."""
    return encoded(Node("Const", [], [(dtype, array.shape)], {"value": array.astype(dtype)}, name), grid)


def reshaped(x: Value, shape: Shape) -> Value:
    """On the same grid. One size may be dynamic."""
    if shape == x.inferred_shape:
        return x
    if x.op == "tfl.RESHAPE":
        return reshaped(x.node.inputs[0], shape)
    if payload_of(x):
        return twin(x, shape, grid_of(x))
    sizes = ops.vector([-1 if size is None else size for size in shape])
    return encoded(Node("tfl.RESHAPE", [x, sizes], [(x.dtype, shape)], name=x.node.name), grid_of(x))


def to_integers(array: Array, scale: float, zero_point: int, dtype: str) -> Array:
    """A scale of 0 stands for a tensor that is not quantized."""
    if not scale:
        return array
    with np.errstate(over="ignore"):
        steps = np.rint(array / np.float32(scale)) + zero_point
    return np.asarray(np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def from_integers(array: Array, scale: float, zero_point: int, dtype: str) -> Array:
    return np.asarray((array.astype(np.float32) - zero_point) * scale, np.float32) if scale else array


def _payload(like: Value, dtype: str, key: Hashable, read: Callable[[], Array]) -> Payload:
    held = np.dtype("int8" if dtype == "int4" else dtype)

    def chunks() -> Iterator[memoryview]:
        """Few enough rows at a time to stay in the processor's cache."""
        array = np.atleast_1d(read())
        step = max(1, BLOCK_ELEMENTS // max(1, math.prod(array.shape[1:])))
        for start in range(0, len(array), step):
            part = np.asarray(in_rows(array[start : start + step]), held).reshape(-1).view(np.uint8)
            yield (part[::2] & 15 | part[1::2] << 4).data if dtype == "int4" else part.data

    return Payload(key, (like.size or 0) * held.itemsize // (1 + (dtype == "int4")), chunks)


def _packed_strings(array: Array) -> bytes:
    """The count, where each string starts and the last one ends, then the strings."""
    offsets = np.cumsum([4 * (array.size + 2), *map(len, array.flat)])
    return np.array([array.size, *offsets], "<i4").tobytes() + b"".join(array.flat)
