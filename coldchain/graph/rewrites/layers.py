"""Give convolutions and dense layers the form that runtimes fuse: weights, then a bias, then an activation."""

import math

import numpy as np

from coldchain.graph import constants, ops, shapes
from coldchain.graph.ir import Node, Value, in_order
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import either_order, rewrite, shared, used_once
from coldchain.graph.table import LINEAR_LAYERS
from coldchain.store.arrays import Array

LARGEST_FOLDED = 1e6  # anything larger is a sentinel, whose arithmetic must stay in the order it was written


@rewrite("BatchMatMulV2")
def as_dense_layer(node: Node) -> Value | None:
    """A stack of matrices times one constant matrix is one taller matrix times it."""
    x, weights = node.inputs
    if weights.rank != 2 or not constants.is_constant(weights) or node.attrs.get("adj_x") or not x.shape[-1]:
        return None
    product = ops.matmul(ops.reshape(x, [-1, x.shape[-1]]), weights, transpose_b=node.attrs.get("adj_y", False))
    return ops.reshape(product, [*ops.sizes(x)[:-1], product.shape[-1] or 0])


@rewrite("MatMul")
def weights_on_the_right(node: Node) -> Value | None:
    """W x' = (x W')', which runtimes take for a dense layer. Equinox has its weights on the left."""
    (weights, x), (flip_weights, flip_x) = node.inputs, shapes.flips(node.attrs)
    if not constants.is_constant(weights) or constants.is_constant(x) or x.dtype != "float32":
        return None
    if not (flip_x or x.op == "Transpose" or x.shape[1] == 1):
        return None
    return ops.flipped(ops.matmul(x if flip_x else ops.flipped(x), weights, transpose_b=not flip_weights))


@rewrite("AddV2", "Sub", "Mul", "RealDiv", "Relu", "Relu6")
def hoist_above_reshape(node: Node) -> Value | None:
    """f(reshape(layer), c) = reshape(f(layer, c)), where c varies only with the layer's channels."""
    pairs = (
        either_order(node)[: 1 if node.op in ("Sub", "RealDiv") else 2]
        if len(node.inputs) > 1
        else [(node.inputs[0], None)]
    )
    for shaped, other in pairs:
        if shaped.op != "Reshape" or not used_once(shaped) or shaped.shape != node.output.shape:
            continue
        x, shape = shaped.node.inputs
        if not used_once(x) or not _split_bias(x):
            continue
        vector = None if other is None else _per_channel(other, shaped, x.shape[-1])
        if other is None or vector is not None:
            inner = rebuilt(node, [x] if other is None else [x, ops.const(vector, name=other.node.name)]).output
            return rebuilt(shaped.node, [inner, shape], shaped.shape).output
    return None


@rewrite("AddV2", "Sub", "Mul", "RealDiv")
def fold_into_layer(node: Node) -> Value | None:
    """(x W + b) s + t = x (W s) + (b s + t), which is all that a batch norm does at inference."""
    for x, other in either_order(node)[: 1 if node.op in ("Sub", "RealDiv") else 2]:
        parts = _split_bias(x) if x.dtype == "float32" and used_once(x) and x.shape == node.output.shape else None
        vector = _per_channel(other, x, x.shape[-1]) if parts else None
        if parts is None or vector is None:
            continue
        layer, bias = parts
        with np.errstate(divide="ignore"):
            vector = -vector if node.op == "Sub" else 1 / vector if node.op == "RealDiv" else vector
        if not (np.abs(vector) < LARGEST_FOLDED).all():
            continue
        if node.op in ("AddV2", "Sub"):
            if bias is None and node.op == "AddV2" and node.inputs[0] is x and other.shape == vector.shape:
                return None  # the form that we are after
            return ops.add(layer, ops.const(vector if bias is None else bias + vector, name=other.node.name))
        if scaled := _scaled(layer, vector):
            return scaled if bias is None else ops.add(scaled, bias * vector)
    return None


@rewrite("MaxPool")
def pad_without_sentinel(node: Node) -> Value | None:
    """Padding with -inf only has to lose to every value, and quantizers would calibrate it as data."""
    padded = node.inputs[0]
    if padded.op != "PadV2" or node.attrs["padding"] != "VALID" or node.attrs.get("data_format", "NHWC") != "NHWC":
        return None
    x, widths, filler = padded.node.inputs
    pads, lowest = constants.literal(widths), constants.scalar(filler)
    if pads is None or lowest is None or lowest > float(np.finfo(np.float32).min) or x.dtype != "float32":
        return None
    if any(max(pair) >= window for pair, window in zip(pads, node.attrs["ksize"], strict=True)):
        return None  # some window holds padding alone
    if x.op in ("Relu", "Relu6"):
        return rebuilt(node, [ops.emit("Pad", [x, widths], x.dtype, padded.shape)], node.output.shape).output
    for axis, (before, after) in enumerate(pads.tolist()):  # a window that overhangs the edge holds the edge too
        first, last = (_edge(x, axis, at_end) for at_end in (False, True))
        x = ops.concat([*[first] * before, x, *[last] * after], axis)
    return rebuilt(node, [x], node.output.shape).output


def _edge(x: Value, axis: int, at_end: bool) -> Value:
    size = ops.sizes(x)[axis]
    start = 0 if not at_end else ops.sub(size, 1) if isinstance(size, Value) else size - 1
    return ops.slice_(
        x, [start if at == axis else 0 for at in range(x.rank)], [1 if at == axis else -1 for at in range(x.rank)]
    )


def _split_bias(x: Value) -> tuple[Value, Array | None] | None:
    """The layer and the bias of `layer` or `layer + bias`."""
    layer, bias = x, None
    if x.op == "AddV2":
        layer, bias = x.node.inputs[0], constants.literal(x.node.inputs[1])
        if bias is None or bias.shape != layer.shape[-1:] or not used_once(layer):
            return None
    if layer.op not in LINEAR_LAYERS or layer.node.attrs.get("data_format", "NHWC") != "NHWC":
        return None
    return (layer, bias) if constants.is_constant(layer.node.inputs[1]) else None


def _per_channel(other: Value, x: Value, channels: int | None) -> Array | None:
    """A constant that broadcasts against x, as a vector over x's last axes, which must hold `channels` values."""
    array = constants.literal(other)
    if array is None or not channels or array.ndim > x.rank:
        return None
    if array.size == 1:
        return np.full(channels, array.flat[0])
    for count in range(1, x.rank + 1):
        last = [size or 0 for size in x.shape[-count:]]
        if math.prod(last) == channels and math.prod(array.shape[:-count]) == 1:
            return np.broadcast_to(array.reshape(array.shape[-count:]), last).reshape(channels)
    return None


def _scaled(layer: Value, scale: Array) -> Value | None:
    """The layer with each output channel's weights scaled, unless that would store shared weights twice."""
    weights = layer.node.inputs[1]
    largest = max(in_order([weights.node]), key=lambda node: node.output.size or 0).output
    if shared(weights) or shared(largest):
        return None
    if layer.op == "DepthwiseConv2dNative":
        scale = scale.reshape(weights.shape[-2] or 0, -1)
    elif layer.op == "Conv2DBackpropInput" or layer.node.attrs.get("transpose_b"):
        scale = scale[:, None]
    operands = list(layer.node.inputs)
    operands[1] = ops.mul(weights, scale)
    return rebuilt(layer.node, operands, layer.shape).output
