"""Ops of TensorFlow sources that only TensorFlow runs, in terms of others."""

from collections.abc import Sequence

from coldchain.graph import ops
from coldchain.graph.ir import Node, Shape, Value
from coldchain.graph.rewriting import rewrite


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


REWRITES = [count_by_comparing, band_by_selecting, pool_3d]
