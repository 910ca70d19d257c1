"""Around a layer that treats each position alike, move work to where there is less of it."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewrites.layers import LARGEST_FOLDED
from coldchain.graph.rewriting import rewrite, used_once

MANY_ROWS = 2048  # a pass over fewer stays in the processor's cache, and costs nothing beside the layer


@rewrite("Conv2D")
def layer_before_enlarging(node: Node) -> Value | None:
    """conv1x1(resize(x)) = resize(conv1x1(x))"""
    resized, kernel = node.inputs
    if not _is_pointwise(node) or not _enlarges(resized) or not used_once(resized):
        return None
    x, size = resized.node.inputs
    small = rebuilt(node, [x, kernel], (*x.shape[:-1], node.output.shape[-1])).output
    return rebuilt(resized.node, [small, size], node.output.shape).output


@rewrite("AddV2")
def bias_before_enlarging(node: Node) -> Value | None:
    """resize(conv(x)) + b = resize(conv(x) + b)"""
    resized, bias = node.inputs
    if not _enlarges(resized) or not used_once(resized) or _per_channel(bias, resized) is None:
        return None
    x, size = resized.node.inputs
    return rebuilt(resized.node, [ops.add(x, bias), size]).output if x.op == "Conv2D" else None


@rewrite("MatMul")
def fold_gain_into_layer(node: Node) -> Value | None:
    """(x g + b) W = x (g W) + b W, for the gain and bias of a norm."""
    flat, weights = node.inputs
    if (flat.shape[0] or 0) < MANY_ROWS or any(node.attrs.values()) or not constants.is_constant(weights):
        return None
    shifted = flat.node.inputs[0] if flat.op == "Reshape" else flat
    scaled, bias = shifted.node.inputs if shifted.op == "AddV2" else (shifted, None)
    if (
        scaled.op != "Mul"
        or shifted.shape[-1:] != flat.shape[-1:]
        or not all(map(used_once, (flat, shifted, scaled, weights)))
    ):
        return None
    x, gain = scaled.node.inputs
    columns = [_per_channel(each, x) for each in (gain, bias) if each]
    if x.op != "Mul" or x.node.inputs[1].op != "Rsqrt" or x.shape != shifted.shape or not all(columns):
        return None
    gains, *biases = (ops.reshape(column, [-1, 1]) for column in columns if column)
    product = ops.matmul(ops.reshape(x, ops.sizes(flat)), ops.mul(weights, gains))
    if not biases:
        return product
    return ops.add(product, constants.evaluate(ops.reduce("Sum", ops.mul(weights, biases[0]), [0])))


def _is_pointwise(conv: Node) -> bool:
    attrs = conv.attrs
    plain = set(attrs["strides"]) == {1} and not any(attrs.get("explicit_paddings") or ())
    return plain and conv.inputs[1].shape[:2] == (1, 1) and attrs.get("data_format", "NHWC") == "NHWC"


def _enlarges(x: Value) -> bool:
    if x.op not in ("ResizeBilinear", "ResizeNearestNeighbor") or x.node.inputs[0].dtype != "float32":
        return False
    sizes = list(zip(x.node.inputs[0].shape[1:3], x.shape[1:3], strict=True))
    return all(old and new and new >= old for old, new in sizes)


def _per_channel(constant: Value, x: Value) -> Value | None:
    array = constants.literal(constant)
    fits = array is not None and array.shape[-1:] == x.shape[-1:] == (array.size,) and array.ndim <= x.rank
    return constant if fits and array is not None and (abs(array) < LARGEST_FOLDED).all() else None
