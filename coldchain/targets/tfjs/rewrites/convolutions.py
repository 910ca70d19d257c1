"""Convolutions and pools, as the plain 2-D ones that every backend runs well."""

import itertools

from coldchain.graph import ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import rewrite
from coldchain.targets.tfjs.rewrites.indexing import part_of


@rewrite("Conv2D", "Conv3D")
def ungroup(node: Node) -> Value | None:
    """Groups of one channel are a depthwise convolution. Wider ones are convolved one by one."""
    x, kernel = node.inputs
    channels, (*window, width, outputs) = x.shape[-1], kernel.fixed_shape or (0, 0)
    if not channels or not width or channels == width or node.attrs.get("data_format") in ("NCHW", "NCDHW"):
        return None
    groups = channels // width
    each = outputs // groups
    if width == 1 and node.op == "Conv2D":
        return rebuilt(node, [x, ops.reshape(kernel, [*window, groups, each])], op="DepthwiseConv2dNative").output
    parts = [[part_of(x, -1, at * width, width), part_of(kernel, -1, at * each, each)] for at in range(groups)]
    shape = (*node.output.shape[:-1], each)
    return ops.concat([ops.emit(node.op, operands, x.dtype, shape, **node.attrs) for operands in parts], -1)


@rewrite("Conv2D", "DepthwiseConv2dNative")
def dilate_the_kernel(node: Node) -> Value | None:
    """TF.js takes strides or dilations, not both."""
    x, kernel = node.inputs
    dilations = node.attrs.get("dilations", [1])
    if max(dilations) == 1 or max(node.attrs["strides"]) == 1 or kernel.fixed_shape is None:
        return None
    for axis in (0, 1):
        first, *others = (_taps(kernel, axis, [at]) for at in range(kernel.shape[axis] or 0))
        gap = [ops.mul(first, 0.0)] * (dilations[axis + 1] - 1)
        kernel = ops.concat([first, *(part for tap in others for part in (*gap, tap))], axis)
    return rebuilt(node, [x, kernel], dilations=[1] * 4).output


@rewrite("Conv2D", "DepthwiseConv2dNative")
def pad_for_long_strides(node: Node) -> Value | None:
    """Where a stride is longer than the window, wasm's SAME padding can come out negative, and all results zero."""
    (x, kernel), strides = node.inputs, node.attrs["strides"][1:3]
    window = [size or 0 for size in kernel.shape[:2]]
    if node.attrs["padding"] != "SAME" or node.attrs.get("data_format") == "NCHW" or 0 in window or window == [1, 1]:
        return None
    if all(stride <= taps for stride, taps in zip(strides, window, strict=True)):
        return None
    edges: list[ops.Size] = []
    space: list[int | None] = []
    for size, taps, stride in zip(ops.sizes(x)[1:3], window, strides, strict=True):
        if isinstance(size, int):
            total = max(taps - 1 - (size - 1) % stride, 0)
            edges, space = [*edges, total // 2, total - total // 2], [*space, size + total]
        else:
            short = ops.sub(taps - 1, ops.elementwise("FloorMod", ops.sub(size, 1), stride))
            added = ops.elementwise("Maximum", short, 0)
            before = ops.elementwise("FloorDiv", added, 2)
            edges, space = [*edges, *([before, ops.sub(added, before)] if taps > 1 else [0, 0])], [*space, None]
    if any(edges):
        amounts = ops.reshape(ops.vector([0, 0, *edges, 0, 0]), [4, 2])
        x = ops.emit("Pad", [x, amounts], x.dtype, (x.shape[0], *space, x.shape[3]))
    return rebuilt(node, [x, kernel], padding="VALID").output


@rewrite("Conv2DBackpropInput")
def transposed_convolution_by_phases(node: Node) -> Value | None:
    """y[s j + r] = sum over t of x[j - t] w[s t + r]: one plain convolution for each r, interleaved.

    wasm's own kernel has no vector code, and is ten times slower.
    """
    result_sizes, kernel, x = node.inputs
    attrs = node.attrs
    if kernel.fixed_shape is None or attrs.get("data_format") == "NCHW" or max(attrs.get("dilations", [1])) > 1:
        return None
    *window, channels, _ = kernel.fixed_shape
    strides = attrs["strides"][1:3]
    counts = [-(-size // stride) for size, stride in zip(window, strides, strict=True)]
    batch, *given, _ = ops.sizes(x)
    rows, columns = (_plus(size, count) for size, count in zip(given, counts, strict=True))
    phases = []
    for phase in itertools.product(*map(range, strides)):
        taps = [range(start, size, stride)[::-1] for start, size, stride in zip(phase, window, strides, strict=True)]
        shape = ops.shape_from([batch, rows, columns, channels])
        if all(taps):
            part = ops.transpose(_taps(_taps(kernel, 0, taps[0]), 1, taps[1]), [0, 1, 3, 2])
            padding = [0, 0, len(taps[0]) - 1, counts[0], len(taps[1]) - 1, counts[1], 0, 0]
            options = {"strides": [1] * 4, "padding": "EXPLICIT", "explicit_paddings": padding}
            phases.append(ops.emit("Conv2D", [x, part], x.dtype, shape, **options))
        else:
            phases.append(ops.emit("ZerosLike", phases[:1], x.dtype, shape))
    blocks = ops.reshape(ops.concat(phases, 3), [-1, columns, strides[0], strides[1] * channels])
    whole = ops.reshape(
        ops.transpose(blocks, [0, 2, 1, 3]), [batch, _times(rows, strides[0]), _times(columns, strides[1]), channels]
    )
    begin = [_cropped(node, axis, given[axis - 1], window[axis - 1]) for axis in (1, 2)]
    return rebuilt(node, [whole, ops.vector([0, *begin, 0]), result_sizes], op="Slice").output


@rewrite("SpaceToDepth")
def space_to_depth(node: Node) -> Value | None:
    (x,), block = node.inputs, node.attrs["block_size"]
    if node.attrs.get("data_format", "NHWC") != "NHWC" or (channels := x.shape[3]) is None:
        return None
    batch, height, width, _ = ops.sizes(x)
    rows, columns = (
        size // block if isinstance(size, int) else ops.elementwise("FloorDiv", size, block) for size in (height, width)
    )
    blocks = ops.transpose(ops.reshape(x, [-1, block, columns, block * channels]), [0, 2, 1, 3])
    return ops.reshape(blocks, [batch, rows, columns, block * block * channels])


def _taps(kernel: Value, axis: int, positions: list[int] | range) -> Value:
    """In ops that stay constant, so that each part is written as a weight of its own."""
    if len(positions) == kernel.shape[axis]:
        return kernel if len(positions) == 1 else ops.apply("ReverseV2", kernel, ops.vector([axis]))
    return ops.concat([part_of(kernel, axis, at, 1) for at in positions], axis)


def _cropped(node: Node, axis: int, given: ops.Size, window: int) -> ops.Size:
    """What the forward convolution would have padded in front."""
    if node.attrs["padding"] != "SAME":
        return int(node.attrs["explicit_paddings"][2 * axis]) if node.attrs["padding"] == "EXPLICIT" else 0
    stride, wanted = node.attrs["strides"][axis], node.output.shape[axis]
    reach = _plus(_times(given, stride), window - stride)
    if isinstance(reach, int) and wanted is not None:
        return max(reach - wanted, 0) // 2
    excess = ops.sub(reach, ops.reshape(ops.slice_(node.inputs[0], [axis], [1]), []))
    return ops.elementwise("FloorDiv", ops.elementwise("Maximum", excess, 0), 2)


def _plus(size: ops.Size, number: int) -> ops.Size:
    return size + number if isinstance(size, int) else ops.add(size, number)


def _times(size: ops.Size, number: int) -> ops.Size:
    return size * number if isinstance(size, int) else ops.mul(size, number)


REWRITES = [
    ungroup,
    dilate_the_kernel,
    pad_for_long_strides,
    transposed_convolution_by_phases,
    space_to_depth,
]
