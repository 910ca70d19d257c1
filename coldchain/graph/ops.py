"""Build nodes and work out their shapes. Lowering rules and rewrites are written with these."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from coldchain.graph import shapes
from coldchain.graph.ir import Node, Shape, Value, dialect
from coldchain.graph.table import ELEMENTWISE, OPS
from coldchain.store.arrays import Array, name_of, put_tensor

LARGE_BYTES = 64 * 1024
"""From this size on, a tensor lies in the store and the graph only refers to it."""

Operand = Value | float | int | bool | Array
Size = int | Value
"""A size or index: fixed, or an int32 scalar known at run time."""


def apply(op: str, *inputs: Value, **attrs: Any) -> Value:
    """An op of the table, whose rule gives the result. Any other op is taken to be elementwise."""
    known = OPS.get(op, OPS["AddV2"])
    dtype = inputs[known.dtype].dtype if isinstance(known.dtype, int) else known.dtype
    assert known.shape and dtype, f"{op} needs `emit`"
    return emit(op, inputs, dtype, known.shape(*inputs, **attrs), **attrs)


def emit(op: str, inputs: Sequence[Value], dtype: str, shape: Shape | None, /, **attrs: Any) -> Value:
    """Any op with one result, where the caller knows more of that result than a rule can."""
    return Node(op, inputs, [(dtype, shape)], attrs).output


def rebuilt(node: Node, inputs: Sequence[Value], shape: Shape | None = None, /, **attrs: Any) -> Node:
    """A node like this one, on other operands or as another `op`. It keeps its attributes, but for a change of dialect.

    It also keeps its results, but for a new `shape`. Types, and an elementwise op's shape, follow from the operands.
    """
    op = attrs.pop("op", node.op)
    if shape is None and op == node.op and op in ELEMENTWISE and _shapes_of(inputs) != _shapes_of(node.inputs):
        shape = shapes.broadcast(*inputs)
    typed_by = OPS[op].dtype if op in OPS else None
    dtype = inputs[typed_by].dtype if isinstance(typed_by, int) else None
    results = [(dtype or out.dtype, out.inferred_shape if shape is None else shape) for out in node.outputs]
    kept = node.attrs if dialect(op) == dialect(node.op) else {}
    copy = Node(op, inputs, results, kept | attrs, node.name)
    copy.guarded = node.guarded
    return copy


def placeholder(dtype: str, shape: Shape | None, name: str = "") -> Value:
    return Node("Placeholder", [], [(dtype, shape)], name=name).output


def stored(digest: str, dtype: str, shape: Shape, name: str = "") -> Value:
    return Node("ImmutableConst", [], [(dtype, shape)], {"memory_region_name": digest}, name).output


def const(value: Any, dtype: str | None = None, name: str = "") -> Value:
    array = np.asarray(value, object if dtype == "string" else dtype)
    if array.dtype == object:
        return Node("Const", [], [("string", array.shape)], {"value": array}, name).output
    if array.nbytes >= LARGE_BYTES:
        return stored(put_tensor(array).digest, name_of(array.dtype), array.shape, name)
    return Node("Const", [], [(name_of(array.dtype), array.shape)], {"value": array}, name).output


def variable(array: Array, name: str) -> Value:
    return Node("Variable", [], [(name_of(array.dtype), array.shape)], {"value": array}, name).output


def vector(items: Sequence[Size]) -> Value:
    """An int32 vector: a shape, a permutation or a list of axes."""
    if not any(isinstance(item, Value) for item in items):
        return const(items, "int32")
    return emit("Pack", list(map(scalar, items)), "int32", (len(items),), axis=0)


def scalar(size: Size) -> Value:
    return size if isinstance(size, Value) else const(size, "int32")


def shape_of(x: Value) -> Value:
    """As an int32 vector, also at an unknown rank."""
    if x.fixed_shape is not None:
        return vector(x.fixed_shape)
    return emit("Shape", [x], "int32", (None if x.inferred_shape is None else x.rank,))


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
    return apply("Range", scalar(start), scalar(limit), scalar(step))


def shape_from(items: Sequence[Size]) -> Shape:
    return tuple(None if isinstance(item, Value) or item < 0 else int(item) for item in items)


def elementwise(op: str, *operands: Operand, **attrs: Any) -> Value:
    """A broadcasting op. Numbers and arrays take the type of the first graph value."""
    return apply(op, *_as_values(operands), **attrs)


def add(a: Operand, b: Operand) -> Value:
    return elementwise("AddV2", a, b)


def sub(a: Operand, b: Operand) -> Value:
    return elementwise("Sub", a, b)


def mul(a: Operand, b: Operand) -> Value:
    return elementwise("Mul", a, b)


def div(a: Operand, b: Operand) -> Value:
    return elementwise("RealDiv", a, b)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return apply("SelectV2", condition, *_as_values([if_true, if_false]))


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


def with_rank(x: Value, rank: int) -> Value:
    """Leading axes of size 1, as broadcasting adds them."""
    return x if x.rank == rank else reshape(x, [1] * (rank - x.rank) + sizes(x))


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    if list(permutation) == list(range(len(permutation))):
        return x
    return apply("Transpose", x, vector(permutation))


def flipped(x: Value) -> Value:
    """With its last two axes swapped."""
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def broadcast_to(x: Value, new: Sequence[Size]) -> Value:
    if shape_from(new) == x.fixed_shape:
        return x
    return emit("BroadcastTo", [x, vector(new)], x.dtype, shape_from(new))


def slice_(x: Value, begin: Sequence[Size], size: Sequence[Size]) -> Value:
    """A size of -1 runs to the end of its axis."""
    return apply("Slice", x, vector(begin), vector(size))


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else apply("ConcatV2", *parts, scalar(axis % parts[0].rank))


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    return apply("GatherV2", x, indices, scalar(axis))


def reduce(op: str, x: Value, axes: Sequence[int], keep_dims: bool = False) -> Value:
    """Sum, Mean, Prod, Max, Min, All or Any."""
    return apply(op, x, vector(axes), keep_dims=keep_dims)


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    """MatMul for two matrices, BatchMatMulV2 for stacks of them."""
    if a.rank == b.rank == 2:
        return apply("MatMul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return apply("BatchMatMulV2", a, b, adj_x=transpose_a, adj_y=transpose_b)


def _shapes_of(values: Sequence[Value]) -> list[Shape | None]:
    return [value.inferred_shape for value in values]


def _as_values(operands: Sequence[Operand]) -> list[Value]:
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Value)), "float32")
    return [operand if isinstance(operand, Value) else const(operand, dtype) for operand in operands]
