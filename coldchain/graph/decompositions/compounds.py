"""Ops that count, place or pool, in terms of others."""

from collections.abc import Sequence

import numpy as np

from coldchain.graph import constants, fake_quantizing, ops, shapes
from coldchain.graph.ir import Node, Shape, Value
from coldchain.graph.rewriting import Replacement, rewrite


@rewrite("DenseBincount")
def count_by_comparing(node: Node) -> Value | None:
    """counts[..., bin] = the sum over x's last axis of (x == bin), each term times its weight."""
    x, size, weights = node.inputs
    if weights.size != 0 and weights.shape != x.shape:
        return None
    column = [*ops.sizes(x), 1]
    bins = ops.count(0, node.output.shape[-1] or ops.cast(size, "int32"))
    hits = ops.elementwise("Equal", ops.reshape(x, column), ops.cast(bins, x.dtype))
    if node.attrs.get("binary_output"):
        return ops.cast(ops.reduce("Any", hits, [x.rank - 1]), node.output.dtype)
    terms = (
        ops.cast(hits, node.output.dtype) if weights.size == 0 else ops.select(hits, ops.reshape(weights, column), 0)
    )
    return ops.reduce("Sum", terms, [x.rank - 1])


@rewrite("MatrixBandPart")
def band_by_selecting(node: Node) -> Value:
    """Keep where row - column <= lower and column - row <= upper. A negative bound is none."""
    x, *bounds = node.inputs
    rows, columns = (ops.count(0, size) for size in ops.sizes(x)[-2:])
    below = ops.sub(ops.reshape(rows, [-1, 1]), columns)
    lower, upper = (
        ops.elementwise("LogicalOr", ops.elementwise("Less", bound, 0), ops.elementwise("LessEqual", distance, bound))
        for distance, bound in zip((below, ops.sub(0, below)), (ops.cast(x, "int32") for x in bounds), strict=True)
    )
    return ops.select(ops.elementwise("LogicalAnd", lower, upper), x, 0)


@rewrite("MaxPool3D", "AvgPool3D")
def pool_3d(node: Node) -> Value | None:
    """A pool over a box is a pool over its planes, then one along its depth."""
    if node.attrs.get("data_format") == "NCDHW":
        return None
    x, result = node.inputs[0], node.output.shape
    window, strides = node.attrs["ksize"], node.attrs["strides"]
    batch, depth, height, width, channels = ops.sizes(x)

    def pooled(planes: Value, axes: Sequence[int], shape: Shape) -> Value:
        attrs = {"ksize": [window[axis] for axis in axes], "strides": [strides[axis] for axis in axes]}
        return ops.emit(node.op[:-2], [planes], x.dtype, shape, padding=node.attrs["padding"], **attrs)

    planes = ops.reshape(x, [-1, height, width, channels])
    planes = pooled(planes, [0, 2, 3, 4], (planes.shape[0], *result[2:]))
    _, height, width, _ = ops.sizes(planes)
    columns = ops.reshape(planes, [batch, depth, -1, channels])
    columns = pooled(columns, [0, 1, 0, 4], (*result[:2], *columns.shape[2:]))
    return ops.reshape(columns, [*ops.sizes(columns)[:2], height, width, channels])


@rewrite("Bucketize")
def bucketize(node: Node) -> Value:
    """The number of boundaries at or below x."""
    x = ops.cast(node.inputs[0], "float32")
    passed = ops.elementwise("GreaterEqual", ops.reshape(x, [*ops.sizes(x), 1]), np.array(node.attrs["boundaries"]))
    return ops.reduce("Sum", ops.cast(passed, "int32"), [x.rank])


@rewrite("OneHot")
def one_hot(node: Node) -> Value:
    indices, depth, on, off = node.inputs
    axis = node.attrs.get("axis", -1) % (indices.rank + 1)
    spaced = ops.reshape(indices, [*ops.sizes(indices)[:axis], 1, *ops.sizes(indices)[axis:]])
    classes = ops.reshape(ops.count(0, node.output.shape[axis] or depth), [-1, *[1] * (indices.rank - axis)])
    return ops.select(ops.elementwise("Equal", spaced, classes), on, off)


@rewrite(*fake_quantizing.OPS)
def fake_quantize(node: Node) -> Value | None:
    """Clip, and round half up to a level."""
    x, *ends = node.inputs
    if not all(map(constants.is_constant, ends)):
        return None
    levels = fake_quantizing.Levels.of(node, *map(constants.evaluate, ends))
    inside = ops.elementwise("Minimum", ops.elementwise("Maximum", x, levels.low), levels.high)
    steps = ops.add(ops.mul(ops.sub(inside, levels.low), levels.per_unit), levels.first + 0.5)
    return ops.mul(ops.elementwise("Floor", steps), levels.step)


@rewrite("Select")
def select_rows(node: Node) -> Value:
    """The old Select lines a vector of conditions up with the first axis."""
    condition, a, b = node.inputs
    if condition.rank == 1 < a.rank:
        condition = ops.reshape(condition, [-1, *[1] * (a.rank - 1)])
    return ops.select(condition, a, b)


@rewrite("Size", "Rank", "ShapeN")
def from_shape(node: Node) -> Replacement:
    shapes = [ops.cast(ops.shape_of(x), node.output.dtype) for x in node.inputs]
    if node.op == "ShapeN":
        return shapes
    return ops.reduce("Prod", shapes[0], [0]) if node.op == "Size" else ops.const(node.inputs[0].rank, "int32")


@rewrite("TensorScatterAdd", "TensorScatterSub")
def scatter_sum(node: Node) -> Value:
    """x ± the updates scattered into zeros."""
    x, indices, updates = node.inputs
    sums = ops.emit("ScatterNd", [ops.cast(indices, "int32"), updates, ops.shape_of(x)], x.dtype, x.inferred_shape)
    return ops.add(x, sums) if node.op == "TensorScatterAdd" else ops.sub(x, sums)


@rewrite("MatMul", "BatchMatMulV2")
def integer_product(node: Node) -> Value | None:
    """The sum of the products of rows and columns: only TensorFlow multiplies matrices of integers."""
    if "int" not in node.output.dtype:
        return None
    a, b = untransposed(node)
    left, right = ops.sizes(a), ops.sizes(b)
    terms = ops.mul(ops.reshape(a, [*left, 1]), ops.reshape(b, [*right[:-2], 1, *right[-2:]]))
    return ops.reduce("Sum", terms, [terms.rank - 2])


def untransposed(product: Node) -> list[Value]:
    flips = shapes.flips(product.attrs)
    return [ops.flipped(x) if flip else x for x, flip in zip(product.inputs, flips, strict=True)]


REWRITES = [count_by_comparing, band_by_selecting, pool_3d, bucketize, one_hot, select_rows, from_shape, scatter_sum]
