"""What a tensor carries beside its type and shape: a constant's bytes, and the meaning of a quantized integer."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Node, Value
from coldchain.quantization.rounding import identity
from coldchain.store.arrays import Array

STORED = "Stored"
"""The op of a constant that is encoded while it is written."""
QUANTIZATION = "quantization"
"""The attribute that holds the `Grid` of a node's result."""
OUTLIERS = "outlier channels"
"""The name of the small float weights that take a layer's loudest inputs round its int8 ones."""
BLOCK_ELEMENTS = 2**17


@dataclass(frozen=True, eq=False)
class Grid:
    """real = scale * (integer - zero_point), with one scale, or one for each index along `axis`."""

    scales: Array
    zero_point: int = 0
    axis: int = 0

    @property
    def zero_points(self) -> Array:
        return np.full(len(self.scales), self.zero_point, np.int64)


@dataclass(frozen=True)
class Payload:
    """Payloads with equal keys have equal bytes, and share a buffer."""

    key: Hashable
    size: int
    chunks: Callable[[], Iterator[bytes | memoryview]]


Encoder = Callable[[Array, slice], Array]
"""Encodes a block, given the rows of the whole tensor that it covers."""


def grid_of(value: Value) -> Grid | None:
    return value.node.attrs.get(QUANTIZATION)


def payload_of(value: Value) -> Payload | None:
    if value.op == STORED:
        payload: Payload = value.node.attrs["payload"]
        return payload
    if not constants.is_constant(value):
        return None
    if value.dtype == "string":
        data = _packed_strings(constants.evaluate(value))
        return Payload(data, len(data), lambda: iter([data]))
    return _encoded(value, value.dtype, lambda block, rows: block, None)


def stored(source: Value, dtype: str, encode: Encoder, variant: Hashable = None, grid: Grid | None = None) -> Value:
    """A constant in another type. `variant` tells apart encodings of one source in one type."""
    attrs = {"payload": _encoded(source, dtype, encode, variant), QUANTIZATION: grid}
    return Node(STORED, [], [(dtype, source.shape)], attrs, constants.label(source)).output


def small(array: Array, dtype: str, grid: Grid | None = None, name: str = "") -> Value:
    """A constant that is made while writing, such as a bias or scales. It never goes to the store."""
    attrs = {"value": array.astype(dtype), QUANTIZATION: grid}
    return Node("Const", [], [(dtype, array.shape)], attrs, name).output


def blocks(array: Array) -> Iterator[tuple[Array, slice]]:
    """A tensor's rows, few enough at a time to stay in the processor's cache."""
    array = np.atleast_1d(array)
    step = max(1, BLOCK_ELEMENTS // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), step):
        yield array[start : start + step], slice(start, start + step)


def _encoded(source: Value, dtype: str, encode: Encoder, variant: Hashable) -> Payload:
    def chunks() -> Iterator[memoryview]:
        for block, rows in blocks(constants.evaluate(source)):
            yield np.ascontiguousarray(encode(block, rows), dtype).reshape(-1).view(np.uint8).data

    return Payload((identity(source), dtype, variant), (source.size or 0) * np.dtype(dtype).itemsize, chunks)


def _packed_strings(array: Array) -> bytes:
    """The count, where each string starts and the last one ends, then the strings."""
    offsets = np.cumsum([4 * (array.size + 2), *map(len, array.flat)])
    return np.array([array.size, *offsets], "<i4").tobytes() + b"".join(array.flat)
