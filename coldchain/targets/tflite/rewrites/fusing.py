"""Rewrites among LiteRT's own ops."""

from ai_edge_litert import schema_py_generated as schema

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Shape, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement, either_order, rewrite, used_once
from coldchain.graph.views import USUAL_RANK
from coldchain.targets.tflite.builtins import ACTIVATION, BUILTINS, LAYERS, PREFIX

WIDER = {
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    "uint32": "int64",
}


@rewrite(*BUILTINS)
def compute_in_wider_type(node: Node) -> Replacement:
    """op(x) = narrow(op(widen(x))), where there is no kernel for the narrow type."""
    kernel = BUILTINS[node.op]
    dtype = node.inputs[kernel.operand].dtype if node.inputs else None
    if dtype is None or dtype in kernel.dtypes or WIDER.get(dtype) not in kernel.dtypes:
        return None
    inputs = [ops.cast(x, WIDER[dtype]) if x.dtype == dtype else x for x in node.inputs]
    types = [(WIDER[dtype] if out.dtype == dtype else out.dtype, out.inferred_shape) for out in node.outputs]
    wide = Node(node.op, inputs, types, node.attrs, node.name)
    return [ops.cast(new, old.dtype) for new, old in zip(wide.outputs, node.outputs, strict=True)]


@rewrite("tfl.ADD")
def fuse_bias(node: Node) -> Replacement:
    """layer(x, w, b) + c = layer(x, w, b + c), for a constant with one number per channel."""
    for layer, bias in either_order(node):
        if layer.op not in LAYERS or layer.node.attrs.get(ACTIVATION) or not used_once(layer):
            continue
        if (
            constants.is_constant(bias)
            and 0 < bias.rank <= layer.rank
            and bias.size == bias.shape[-1] == layer.shape[-1]
        ):
            at = LAYERS[layer.op].bias
            bias = ops.reshape(bias, [-1])
            earlier = [old for old in layer.node.inputs[at:] if constants.scalar(old) != 0]
            operands = [*layer.node.inputs[:at], ops.add(earlier[0], bias) if earlier else bias]
            return rebuilt(layer.node, operands, **node.attrs).outputs
    return None


@rewrite("tfl.RELU", "tfl.RELU6")
def fuse_activation(node: Node) -> Replacement:
    x = node.inputs[0]
    if x.op not in (*LAYERS, "tfl.ADD") or x.node.attrs.get(ACTIVATION) or not used_once(x):
        return None
    activation = getattr(schema.ActivationFunctionType, node.op.removeprefix(PREFIX))
    return rebuilt(x.node, x.node.inputs, **{ACTIVATION: activation}).outputs


@rewrite("tfl.RESHAPE")
def dense_keeps_leading_axes(node: Node) -> Replacement:
    """unflatten(dense(flatten(x))) = dense(x)."""
    dense = node.inputs[0]
    if dense.op != "tfl.FULLY_CONNECTED" or not used_once(dense) or dense.node.inputs[0].op != "tfl.RESHAPE":
        return None
    flat, *parameters = dense.node.inputs
    x, result = flat.node.inputs[0], node.output

    def keeping_axes(x: Value) -> Value:
        return rebuilt(dense.node, [x, *parameters], (*x.shape[:-1], dense.shape[-1]), keepNumDims=True).output

    def reshaped(x: Value, shape: Shape) -> Value:
        return ops.emit("tfl.RESHAPE", [x, ops.vector([size or -1 for size in shape])], x.dtype, shape)

    if dense.rank != 2 or None in (flat.shape[-1], dense.shape[-1]) or 0 in x.shape or 0 in result.shape:
        return None
    if x.shape.count(None) > 1 or result.shape.count(None) > 1 or flat.rank != 2:
        return None
    if x.rank > 2 and x.shape[-1] == flat.shape[-1]:
        kept = keeping_axes(x)
        if kept.shape == result.shape:
            return kept
        if x.rank <= USUAL_RANK:
            return reshaped(kept, result.shape)
    if 2 < result.rank <= USUAL_RANK and result.shape[-1] == dense.shape[-1] and used_once(flat):
        return keeping_axes(reshaped(x, (*result.shape[:-1], flat.shape[-1])))
    return None


REWRITES = [compute_in_wider_type, fuse_bias, fuse_activation, dense_keeps_leading_axes]
