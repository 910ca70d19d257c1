"""A bias and an activation ride along in the convolution or product before them."""

from coldchain.graph import constants, ops, rewriting
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import either_order, rewrite, used_once

FUSED = {"Conv2D": "_FusedConv2D", "DepthwiseConv2dNative": "FusedDepthwiseConv2dNative", "MatMul": "_FusedMatMul"}


@rewrite("AddV2")
def fuse_bias(node: Node) -> Value | None:
    for x, bias in either_order(node):
        if x.op in FUSED and x.dtype == "float32" and used_once(x) and constants.is_constant(bias):
            channels = x.shape[-1]
            if channels and bias.shape[-1:] == (channels,) and bias.size == channels and bias.rank <= x.rank:
                operands = [*x.node.inputs, ops.reshape(bias, [channels])]
                return rebuilt(x.node, operands, op=FUSED[x.op], fused_ops=["BiasAdd"]).output
    return None


@rewrite("Relu", "Relu6")
def fuse_activation(node: Node) -> Value | None:
    (x,) = node.inputs
    if x.node.attrs.get("fused_ops") != ["BiasAdd"] or not used_once(x):
        return None
    return rebuilt(x.node, x.node.inputs, fused_ops=["BiasAdd", node.op]).output


def undo(model: Model) -> None:
    @rewrite(*FUSED.values())
    def unfuse(node: Node) -> Value:
        (op,) = (plain for plain, fused in FUSED.items() if fused == node.op)
        layer = rebuilt(node, node.inputs[:2], op=op)
        _, *activation = layer.attrs.pop("fused_ops")
        biased = ops.add(layer.output, node.inputs[2])
        return ops.elementwise(activation[0], biased) if activation else biased

    rewriting.apply(model, [unfuse])


REWRITES = [fuse_bias, fuse_activation]
