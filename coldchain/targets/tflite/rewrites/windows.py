"""Convolutions and pools. LiteRT has channels last, SAME or VALID padding, and its own order of kernel axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Shape, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.builtins import SAME, VALID
from coldchain.targets.tflite.rewrites import at_run_time


@at_run_time("Conv2D", "DepthwiseConv2dNative")
def convolution(node: Node) -> Replacement:
    x, kernel = node.inputs
    if kernel.fixed_shape is None or _channels_first(node):
        return None
    height, width, per_group, last = kernel.fixed_shape
    _, dilation_h, dilation_w, _ = node.attrs.get("dilations") or (1, 1, 1, 1)
    x, options = _padded(node, x, ((height - 1) * dilation_h + 1, (width - 1) * dilation_w + 1), 0.0)
    options |= {"dilationHFactor": dilation_h, "dilationWFactor": dilation_w}
    channels = per_group if node.op == "DepthwiseConv2dNative" else x.shape[-1]
    if channels and (node.op == "DepthwiseConv2dNative" or per_group == 1 < channels):
        outputs = per_group * last
        operands = [x, ops.reshape(kernel, [1, height, width, outputs]), _no_bias(outputs, x)]
        return rebuilt(
            node, operands, op="tfl.DEPTHWISE_CONV_2D", depthMultiplier=outputs // channels, **options
        ).outputs
    return rebuilt(
        node, [x, ops.transpose(kernel, [3, 0, 1, 2]), _no_bias(last, x)], op="tfl.CONV_2D", **options
    ).outputs


@at_run_time("Conv2DBackpropInput")
def transposed_convolution(node: Node) -> Replacement:
    """Explicit padding of the forward convolution is cropped from a VALID result."""
    sizes, kernel, x = node.inputs
    outputs = kernel.shape[2]
    if outputs is None or _channels_first(node):
        return None
    if node.output.shape[-1] not in (outputs, None) or max(node.attrs.get("dilations") or [1]) > 1:
        return None
    pads = _explicit_padding(node)
    shape = _grown(node.output.shape, pads)
    whole = ops.add(sizes, pads.sum(1)) if pads.any() else sizes
    operands = [whole, ops.transpose(kernel, [2, 0, 1, 3]), x, _no_bias(outputs, x)]
    result = ops.emit("tfl.TRANSPOSE_CONV", operands, x.dtype, shape, **_strides_and_padding(node))
    return rebuilt(node, [result, ops.vector(pads[:, 0].tolist()), sizes], op="Slice").outputs if pads.any() else result


@at_run_time("Conv3D", "Conv3DBackpropInputV2")
def convolution_3d(node: Node) -> Replacement:
    forward = node.op == "Conv3D"
    grouped = (node.inputs[0] if forward else node.output).shape[-1] != node.inputs[1].shape[3]
    if grouped or _channels_first(node):
        return None
    dilations = (node.attrs.get("dilations") or [1] * 5)[1:4]
    options = dict(zip(("dilationDFactor", "dilationHFactor", "dilationWFactor"), dilations, strict=True))
    options |= _strides_and_padding(node) | {"strideD": node.attrs["strides"][1]}
    return rebuilt(node, node.inputs, op="tfl.CONV_3D" if forward else "tfl.CONV_3D_TRANSPOSE", **options).outputs


@at_run_time("MaxPool", "AvgPool")
def pool(node: Node) -> Replacement:
    batch, height, width, channels = node.attrs["ksize"]
    if (batch, channels, node.attrs["strides"][0], node.attrs["strides"][3]) != (1, 1, 1, 1) or _channels_first(node):
        return None
    x = node.inputs[0]
    x, options = _padded(node, x, (height, width), 0.0 if x.op in ("tfl.RELU", "tfl.RELU6") else -math.inf)
    if height == width == 1:  # XNNPACK refuses a window of one with a stride
        steps = [ops.vector([0] * 4), ops.vector([0] * 4), ops.vector(node.attrs["strides"])]
        return rebuilt(node, [x, *steps], op="tfl.STRIDED_SLICE", beginMask=15, endMask=15).outputs
    op = "tfl.MAX_POOL_2D" if node.op == "MaxPool" else "tfl.AVERAGE_POOL_2D"
    return rebuilt(node, [x], op=op, filterHeight=height, filterWidth=width, **options).outputs


def _channels_first(node: Node) -> bool:
    return bool(node.attrs.get("data_format", "").startswith("NC"))


def _no_bias(channels: int, like: Value) -> Value:
    return ops.const(np.zeros(channels), like.dtype)


def _strides_and_padding(node: Node) -> dict[str, Any]:
    *_, stride_h, stride_w, _ = node.attrs["strides"]
    return {"strideH": stride_h, "strideW": stride_w, "padding": SAME if node.attrs["padding"] == "SAME" else VALID}


def _explicit_padding(node: Node) -> Any:
    return np.reshape(node.attrs["explicit_paddings"] if node.attrs["padding"] == "EXPLICIT" else [0] * 8, (4, 2))


def _grown(shape: Shape, pads: Any) -> Shape:
    return tuple(None if size is None else size + int(pad.sum()) for size, pad in zip(shape, pads, strict=True))


def _padded(node: Node, x: Value, window: Sequence[int], fill: float) -> tuple[Value, dict[str, Any]]:
    """The input and options for an op's padding: SAME where that comes to the same, else an op in front."""
    options, pads = _strides_and_padding(node), _explicit_padding(node)

    def is_same(image: Value, widths: Any) -> bool:
        sides = map(same_padding, image.shape[1:3], window, node.attrs["strides"][1:3])
        return widths is not None and widths.tolist() == [[0, 0], *sides, [0, 0]]

    if not pads.any():
        follows_zeros = options["padding"] == VALID and "Pool" not in node.op and x.op == "tfl.PAD"
        if follows_zeros and is_same(x.node.inputs[0], constants.literal(x.node.inputs[1])):
            return x.node.inputs[0], options | {"padding": SAME}
        return x, options
    if is_same(x, pads):
        return x, options | {"padding": SAME}
    operands = [x, ops.const(pads, "int32"), *([ops.const(fill, x.dtype)] if fill else [])]
    return ops.emit("tfl.PADV2" if fill else "tfl.PAD", operands, x.dtype, _grown(x.shape, pads)), options


def same_padding(size: int | None, window: int, stride: int) -> list[int] | None:
    if size is None and stride > 1:
        return None
    total = max(window - ((size or 0) % stride or stride), 0)
    return [total // 2, total - total // 2]


REWRITES = [convolution, transposed_convolution, convolution_3d, pool]
