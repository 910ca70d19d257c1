"""Spell the compound ops of TensorFlow sources in the plain ones that the other rewrites and the formats know."""

import functools

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement, rewrite, unused

SYNONYMS = {"Add": "AddV2", "BatchMatMul": "BatchMatMulV2", "BatchMatMulV3": "BatchMatMulV2", "Inv": "Reciprocal"}


@rewrite(*SYNONYMS)
def synonym(node: Node) -> Value | None:
    if any(operand.dtype != node.output.dtype for operand in node.inputs) or node.output.dtype == "string":
        return None
    return ops.emit(SYNONYMS[node.op], node.inputs, node.output.dtype, node.output.inferred_shape, **node.attrs)


@rewrite("AddN")
def add_n(node: Node) -> Value | None:
    return None if node.output.dtype == "variant" else functools.reduce(ops.add, node.inputs)


@rewrite("BiasAdd")
def bias_add(node: Node) -> Value | None:
    x, bias = node.inputs
    if node.attrs.get("data_format", "NHWC") == "NHWC":
        return ops.emit("AddV2", [x, bias], x.dtype, node.output.inferred_shape)
    return ops.add(x, _along_channels(node, bias))


@rewrite("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(node: Node) -> Replacement:
    """(x - mean) scale / sqrt(variance + epsilon) + offset. Only training reads its other results."""
    x, scale, offset, mean, variance = node.inputs
    if node.attrs["is_training"] or x.dtype != scale.dtype or not all(map(unused, node.outputs[1:])):
        return None
    factor = ops.mul(scale, ops.elementwise("Rsqrt", ops.add(variance, node.attrs["epsilon"])))
    shift = ops.sub(offset, ops.mul(mean, factor))
    result = ops.add(ops.mul(x, _along_channels(node, factor)), _along_channels(node, shift))
    return [result, *[mean] * (len(node.outputs) - 1)]


@rewrite("MaxPool", "AvgPool", "Conv2D", "DepthwiseConv2dNative")
def channels_last(node: Node) -> Value | None:
    """Runtimes on a CPU take only NHWC."""
    if node.attrs.get("data_format") != "NCHW" or node.attrs["padding"] == "EXPLICIT":
        return None
    order = (0, 2, 3, 1)
    shape = tuple(node.output.shape[axis] for axis in order)
    result = rebuilt(node, [ops.transpose(node.inputs[0], order), *node.inputs[1:]], shape).output
    for name in node.attrs.keys() & {"strides", "dilations", "ksize"}:
        result.node.attrs[name] = [node.attrs[name][axis] for axis in order]
    result.node.attrs["data_format"] = "NHWC"
    return ops.transpose(result, (0, 3, 1, 2))


@rewrite("Einsum")
def einsum(node: Node) -> Value | None:
    """Sum out what only one operand has, and multiply the rest as [batch, free, shared] by [batch, shared, free]."""
    spelt, result = _without_ellipsis(node)
    if any(len(set(labels)) < len(labels) for labels in spelt):
        return None
    operands: list[tuple[Value, str]] = []
    size: dict[str, ops.Size] = {}
    for position, (x, labels) in enumerate(zip(node.inputs, spelt, strict=True)):
        wanted = result + "".join(spelt[:position] + spelt[position + 1 :])
        if alone := [axis for axis, label in enumerate(labels) if label not in wanted]:
            x, labels = ops.reduce("Sum", x, alone), "".join(label for label in labels if label in wanted)
        for label, length in zip(labels, ops.sizes(x), strict=True):
            if isinstance(length, int) and isinstance(size.get(label), int) and size[label] != length:
                return None  # an axis that broadcasts
            size[label] = length if isinstance(length, int) else size.get(label, length)
        operands.append((x, labels))
    if len(operands) == 1:
        return ops.transpose(operands[0][0], [operands[0][1].index(label) for label in result])
    (a, of_a), (b, of_b) = sorted(
        operands, key=lambda operand: (constants.is_constant(operand[0]), result[-1:] in operand[1])
    )
    batch = [label for label in result if label in of_a and label in of_b]
    shared = [label for label in of_a if label in of_b and label not in result]
    rows = [label for label in (result if batch else of_a) if label in of_a and label not in of_b]
    columns = [label for label in of_b if label not in of_a]

    def as_matrices(x: Value, labels: str, *groups: list[str]) -> Value:
        moved = ops.transpose(x, [labels.index(label) for group in (batch, *groups) for label in group])
        stacked = [[label] for label in batch] if len(batch) <= 2 else [batch]
        return ops.reshape(moved, [ops.product([size[label] for label in group]) for group in (*stacked, *groups)])

    flip = bool(batch) and of_b[-1] in shared  # as keys lie
    right = as_matrices(b, of_b, *((columns, shared) if flip else (shared, columns)))
    product = ops.matmul(as_matrices(a, of_a, rows, shared), right, transpose_b=flip)
    labels_now = [*batch, *rows, *columns]
    return ops.transpose(ops.reshape(product, [size[label] for label in labels_now]), [*map(labels_now.index, result)])


def _without_ellipsis(node: Node) -> tuple[list[str], str]:
    given, result = node.attrs["equation"].split("->")
    spelt, spare = given.split(","), "9876543210"
    covered = [x.rank - len(labels.replace("...", "")) for x, labels in zip(node.inputs, spelt, strict=True)]
    spelt = [labels.replace("...", spare[len(spare) - count :]) for labels, count in zip(spelt, covered, strict=True)]
    return spelt, result.replace("...", spare[len(spare) - max(covered) :])


def _along_channels(node: Node, vector: Value) -> Value:
    if node.attrs.get("data_format", "NHWC").endswith("C"):
        return vector
    return ops.reshape(vector, [-1] + [1] * (node.output.rank - 2))
