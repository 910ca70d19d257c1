"""Where activations dwarf the weights, XNNPACK's own tables and copies decide a model's memory and much of its time."""

from collections import defaultdict

from coldchain.graph import blocks, constants, ops, rewriting
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewrites.pointwise import MANY_ROWS
from coldchain.graph.rewriting import Rewrite, rewrite, used_once
from coldchain.targets.tflite.builtins import SAME, VALID
from coldchain.targets.tflite.rewrites.windows import same_padding

LARGEST_TABLE = 2**20  # pointers
STRIP_COUNTS = range(16, 3, -1)
ACTIVATIONS = ("tfl.GELU", "tfl.HARD_SWISH", "tfl.LEAKY_RELU", "tfl.LOGISTIC", "tfl.TANH")


@rewrite("tfl.CONV_2D", "tfl.DEPTHWISE_CONV_2D")
def convolve_in_strips(node: Node) -> Value | None:
    """For each convolution, XNNPACK keeps a pointer for every tap of every pixel: 52 MB at 704 x 1024.

    The images of a batch share that table. So a large image is cut into a batch of overlapping strips.
    """
    (x, kernel, bias), result, options = node.inputs, node.output, node.attrs
    if x.fixed_shape is None or result.fixed_shape is None or kernel.fixed_shape is None or x.shape[0] != 1:
        return None
    (_, height, width, channels), (_, rows, columns, _), (_, tall, wide, _) = (
        x.fixed_shape,
        result.fixed_shape,
        kernel.fixed_shape,
    )
    count = next((count for count in STRIP_COUNTS if not rows % count), 0)
    if tall * wide == 1 or rows * columns * tall * wide <= LARGEST_TABLE or not count:
        return None
    stride, reach = options["strideH"], (tall - 1) * options["dilationHFactor"] + 1
    span = (wide - 1) * options["dilationWFactor"] + 1
    is_same = options["padding"] == SAME
    top, bottom = (is_same and same_padding(height, reach, stride)) or (0, 0)
    sides = (is_same and same_padding(width, span, options["strideW"])) or [0, 0]
    step = rows // count * stride
    if height != count * step or (top + bottom) * 4 > step or (not is_same and reach > stride):
        return None
    strips = ops.reshape(x, [count, step, width, channels])
    borders = [(range(count - 1), range(step - top, step), [1, 0]), (range(1, count), range(bottom), [0, 1])]
    above, below = (
        [_padded(blocks.sliced(strips, [others, lines, None, None]), [missing, [0, 0], [0, 0], [0, 0]])]
        if lines
        else []
        for others, lines, missing in borders
    )
    strips = _padded(ops.concat([*above, strips, *below], 1), [[0, 0], [0, 0], sides, [0, 0]])
    shape = (count, rows // count, *result.shape[2:])
    return ops.reshape(rebuilt(node, [strips, kernel, bias], shape, padding=VALID).output, result.fixed_shape)


@rewrite("tfl.RESIZE_BILINEAR")
def resize_by_axis(node: Node) -> Value | None:
    """Its table has 40 bytes for each pixel. With rows as a batch, and then as channels, there are few pixels."""
    x, result = node.inputs[0], node.output
    if x.fixed_shape is None or result.fixed_shape is None or x.shape[0] != 1 or 1 in x.shape[1:3]:
        return None
    (_, height, width, channels), (_, rows, columns, _) = x.fixed_shape, result.fixed_shape
    if rows * columns * 5 <= LARGEST_TABLE // 2:
        return None
    x = ops.reshape(x, [height, 1, width, channels])
    x = rebuilt(node, [x, ops.vector([1, columns])], (height, 1, columns, channels)).output
    x = ops.reshape(x, [1, height, 1, columns * channels])
    x = rebuilt(node, [x, ops.vector([rows, 1])], (1, rows, 1, columns * channels)).output
    return ops.reshape(x, result.fixed_shape)


@rewrite("tfl.TRANSPOSE_CONV")
def enlarge_by_depth(node: Node) -> Value | None:
    """Where its windows do not overlap, a transposed convolution is a pointwise one that gives each pixel's block."""
    _, kernel, x, bias = node.inputs
    outputs, block, wide, inputs = kernel.fixed_shape or (0, 0, 0, 0)
    if not 1 < block == wide == node.attrs["strideH"] == node.attrs["strideW"] or x.fixed_shape is None:
        return None
    batch, height, width, _ = x.fixed_shape
    if node.output.shape[1:3] != (height * block, width * block) or not constants.is_constant(kernel):
        return None
    operands = [
        x,
        ops.reshape(ops.transpose(kernel, [1, 2, 0, 3]), [-1, 1, 1, inputs]),
        ops.concat([bias] * block**2, 0),
    ]
    options = {"strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1, "padding": VALID}
    deep = rebuilt(node, operands, (batch, height, width, block**2 * outputs), op="tfl.CONV_2D", **options).output
    return ops.emit("tfl.DEPTH_TO_SPACE", [deep], x.dtype, node.output.shape, blockSize=block)


def split_layers(model: Model) -> None:
    for graph in model.graphs():
        rewriting.sweep(graph, [_splitting(graph)])


def _splitting(graph: Graph) -> Rewrite:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes():
        for x in node.inputs:
            readers[x].append(node)

    @rewrite("tfl.SLICE")
    def slice_the_weights(node: Node) -> Value | None:
        """f(x W)[..., part] = f(x W[:, part]), where the parts are all that is read of it."""
        whole = node.inputs[0]
        dense = whole.node.inputs[0] if whole.op in ACTIVATIONS else whole
        if dense.op != "tfl.FULLY_CONNECTED" or (whole.size or 0) < MANY_ROWS * (whole.shape[-1] or 1):
            return None
        parts = [_channels(reader) for reader in readers[whole]]
        if not all(parts) or sum(map(len, parts)) > (whole.shape[-1] or 0) or whole in graph.outputs.values():
            return None
        x, *parameters = dense.node.inputs
        if not used_once(parameters[0]) or not (dense is whole or used_once(dense)):
            return None
        operands = [x, *(blocks.along(each, 0, _channels(node)) for each in parameters)]
        part = rebuilt(dense.node, operands, node.output.shape).output
        return part if dense is whole else rebuilt(whole.node, [part], node.output.shape).output

    return slice_the_weights


def _channels(node: Node) -> range:
    """Those that a slice of nothing but channels takes."""
    begin = constants.integers(node.inputs[1]) if node.op == "tfl.SLICE" else None
    if not begin or node.output.fixed_shape is None or node.output.shape[:-1] != node.inputs[0].shape[:-1]:
        return range(0)
    return range(begin[-1], begin[-1] + node.output.fixed_shape[-1])


def _padded(x: Value, widths: list[list[int]]) -> Value:
    return ops.apply("Pad", x, ops.const(widths, "int32")) if any(map(any, widths)) else x
