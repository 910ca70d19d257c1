"""Build nodes and work out their shapes. Lowering rules and rewrites are written with these."""

import functools
import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from coldchain.graph.ir import Node, Shape, Value
from coldchain.store.arrays import Array, put_tensor

LARGE_BYTES = 64 * 1024
"""From this size on, a tensor lies in the store and the graph only refers to it."""

PREDICATES = {
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("IsNan", "IsInf", "IsFinite"),
}

Operand = Value | float | int | bool | Array
Size = int | Value
"""A size or index: fixed, or an int32 scalar known at run time."""


def emit(op: str, inputs: Sequence[Value], dtype: str, shape: Shape | None, /, **attrs: Any) -> Value:
    """Any op with one result."""
    return Node(op, inputs, [(dtype, shape)], attrs).output


def placeholder(dtype: str, shape: Shape | None, name: str = "") -> Value:
    return Node("Placeholder", [], [(dtype, shape)], name=name).output


def stored(digest: str, dtype: str, shape: Shape, name: str = "") -> Value:
    return Node("ImmutableConst", [], [(dtype, shape)], {"memory_region_name": digest}, name).output


def const(value: Any, dtype: str | None = None, name: str = "") -> Value:
    array = np.asarray(value, object if dtype == "string" else dtype)
    if array.dtype == object:
        return Node("Const", [], [("string", array.shape)], {"value": array}, name).output
    if array.nbytes >= LARGE_BYTES:
        return stored(put_tensor(array).digest, array.dtype.name, array.shape, name)
    return Node("Const", [], [(array.dtype.name, array.shape)], {"value": array}, name).output


def variable(array: Array, name: str) -> Value:
    return Node("Variable", [], [(array.dtype.name, array.shape)], {"value": array}, name).output


def vector(items: Sequence[Size]) -> Value:
    """An int32 vector: a shape, a permutation or a list of axes."""
    if not any(isinstance(item, Value) for item in items):
        return const(items, "int32")
    scalars = [item if isinstance(item, Value) else const(item, "int32") for item in items]
    return emit("Pack", scalars, "int32", (len(items),), axis=0)


def items(vector: Value, known: Sequence[int | None]) -> list[Size]:
    """The entries of an integer vector: those that are not `known` or constant are read at run time."""
    if vector.op == "Const":
        known = [
            int(item) if size is None else size for size, item in zip(known, vector.node.attrs["value"], strict=True)
        ]
    if vector.op == "Pack":
        return [
            cast(item, "int32") if size is None else size for size, item in zip(known, vector.node.inputs, strict=True)
        ]
    vector = cast(vector, "int32")
    return [reshape(slice_(vector, [at], [1]), []) if size is None else size for at, size in enumerate(known)]


def sizes(x: Value) -> list[Size]:
    """The size of each axis, read at run time where it is dynamic."""
    return items(emit("Shape", [x], "int32", (x.rank,)), x.shape)


def product(factors: Sequence[Size]) -> Size:
    fixed = math.prod(factor for factor in factors if not isinstance(factor, Value))
    dynamic = [factor for factor in factors if isinstance(factor, Value)]
    if not dynamic:
        return fixed
    total = functools.reduce(mul, dynamic)
    return total if fixed == 1 else mul(total, fixed)


def count(start: Size, limit: Size, step: int = 1) -> Value:
    """The int32 range from `start` up to `limit`."""
    if isinstance(start, int) and isinstance(limit, int):
        return const(np.arange(start, limit, step), "int32")
    bounds = [each if isinstance(each, Value) else const(each, "int32") for each in (start, limit, step)]
    return emit("Range", bounds, "int32", (None,))


def shape_from(items: Sequence[Size]) -> Shape:
    return tuple(None if isinstance(item, Value) or item < 0 else int(item) for item in items)


def broadcast_shape(*shapes: Shape) -> Shape:
    def merged(column: tuple[int | None, ...]) -> int | None:
        fixed = [size for size in column if size not in (1, None)]
        return fixed[0] if fixed else None if None in column else 1

    return tuple(map(merged, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))[::-1]


def elementwise(op: str, *operands: Operand, **attrs: Any) -> Value:
    """A broadcasting op. Numbers and arrays take the type of the first graph value."""
    values = _as_values(operands)
    dtype = "bool" if op in PREDICATES else values[0].dtype
    return emit(op, values, dtype, broadcast_shape(*(value.shape for value in values)), **attrs)


def add(a: Operand, b: Operand) -> Value:
    return elementwise("AddV2", a, b)


def sub(a: Operand, b: Operand) -> Value:
    return elementwise("Sub", a, b)


def mul(a: Operand, b: Operand) -> Value:
    return elementwise("Mul", a, b)


def div(a: Operand, b: Operand) -> Value:
    return elementwise("RealDiv", a, b)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    values = [condition, *_as_values([if_true, if_false])]
    return emit("SelectV2", values, values[1].dtype, broadcast_shape(*(value.shape for value in values)))


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else emit("Cast", [x], dtype, x.inferred_shape)


def reshape(x: Value, new: Sequence[Size]) -> Value:
    """One size may be -1."""
    shape = shape_from(new)
    known = math.prod(size for size in shape if size is not None)
    if shape.count(None) == 1 and known:  # a lone dynamic size follows from the others
        new = [(-1 if x.size is None else x.size // known) if size is None else size for size in shape]
        shape = shape_from(new)
    if shape == x.inferred_shape and shape.count(None) <= 1 and known:
        return x
    return emit("Reshape", [x, vector(new)], x.dtype, shape)


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    if list(permutation) == list(range(len(permutation))):
        return x
    return emit("Transpose", [x, vector(permutation)], x.dtype, tuple(x.shape[axis] for axis in permutation))


def broadcast_to(x: Value, new: Sequence[Size]) -> Value:
    if shape_from(new) == x.fixed_shape:
        return x
    return emit("BroadcastTo", [x, vector(new)], x.dtype, shape_from(new))


def slice_(x: Value, begin: Sequence[Size], size: Sequence[Size]) -> Value:
    """A size of -1 runs to the end of its axis."""
    shape = tuple(
        whole - start if wanted == -1 and whole is not None and not isinstance(start, Value) else fixed
        for whole, start, wanted, fixed in zip(x.shape, begin, size, shape_from(size), strict=True)
    )
    return emit("Slice", [x, vector(begin), vector(size)], x.dtype, shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    columns = list(zip(*(part.shape for part in parts), strict=True))
    shape = [next((size for size in column if size is not None), None) for column in columns]
    shape[axis] = None if None in columns[axis] else sum(columns[axis])
    return emit("ConcatV2", [*parts, const(axis % len(shape), "int32")], parts[0].dtype, tuple(shape))


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return emit("GatherV2", [x, indices, const(axis, "int32")], x.dtype, shape)


def reduce(op: str, x: Value, axes: Sequence[int], keep_dims: bool = False) -> Value:
    """Sum, Mean, Prod, Max, Min, All or Any, over axes counted from the front."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep_dims or axis not in axes)
    return emit(op, [x, vector(axes)], x.dtype, shape, keep_dims=keep_dims)


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    """MatMul for two matrices, BatchMatMulV2 for stacks of them."""
    product = (a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1])
    if a.rank == b.rank == 2:
        return emit("MatMul", [a, b], a.dtype, product, transpose_a=transpose_a, transpose_b=transpose_b)
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), *product)
    return emit("BatchMatMulV2", [a, b], a.dtype, shape, adj_x=transpose_a, adj_y=transpose_b)


def _as_values(operands: Sequence[Operand]) -> list[Value]:
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Value)), "float32")
    return [operand if isinstance(operand, Value) else const(operand, dtype) for operand in operands]
