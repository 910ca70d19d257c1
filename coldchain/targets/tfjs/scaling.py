"""Put per-channel factors into the graph. They follow the op that uses the weight wherever the algebra allows:
wasm then packs the weight once, not on every call, and a lookup touches only the rows that it picks."""

import math
from collections.abc import Callable, Mapping

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.store.arrays import Array

DEPTHWISE = ("DepthwiseConv2dNative", "FusedDepthwiseConv2dNative")


def scaled(model: Model, factors: Mapping[Value, Array]) -> Model:
    """A copy of the model in which each of these constants is multiplied by its factors."""
    return Model({name: _copy(graph, factors) for name, graph in model.entries.items()}, model.initializer)


def _copy(graph: Graph, factors: Mapping[Value, Array]) -> Graph:
    copies: dict[Value, Value] = {}
    for node in constants.split(graph)[0]:
        attrs = {key: _copy(attr, factors) if isinstance(attr, Graph) else attr for key, attr in node.attrs.items()}
        copy = rebuilt(node, [*(copies.get(value, value) for value in node.inputs)], **attrs)
        copies |= dict(zip(node.outputs, _with_factors(copy, factors), strict=True))
    return Graph(
        {name: copies[value] for name, value in graph.inputs.items()},
        {name: copies.get(value, value) for name, value in graph.outputs.items()},
    )


def _with_factors(node: Node, factors: Mapping[Value, Array]) -> list[Value]:
    places = [at for at, value in enumerate(node.inputs) if value in factors]
    rule = RULES.get((node.op, places[0])) if len(places) == 1 else None
    if rule and (result := rule(node, factors[node.inputs[places[0]]])):
        return [result]
    for at in places if node.op != "Shape" else ():
        node.inputs[at] = _times(_running(node.inputs[at]), factors[node.inputs[at]])
    return node.outputs


def _running(weight: Value) -> Value:
    """Keeps a product with the weight from being taken for a constant, and computed while writing."""
    shape = ops.emit("Shape", [weight], "int32", (weight.rank,))
    return ops.emit("Reshape", [weight, shape], weight.dtype, weight.shape)


def _times(x: Value, factors: Array | Value) -> Value:
    operand = factors if isinstance(factors, Value) else ops.const(factors, name="factors")
    return ops.emit("Mul", [x, operand], x.dtype, x.inferred_shape)


def _columns(node: Node, factors: Array) -> Value | None:
    """relu(x (w f) + b) = relu(x w + b / f) f, since f > 0. Relu6 has to come after."""
    channels = factors.shape[-2:] if node.op in DEPTHWISE else factors.shape[-1:]
    if not factors.size == math.prod(channels) == node.output.shape[-1]:
        return None
    row = factors.reshape(-1)
    if len(node.inputs) == 2:
        return _times(node.output, row)
    bias = ops.const(constants.evaluate(node.inputs[2]) / row, name=constants.label(node.inputs[2]))
    fused = [op for op in node.attrs["fused_ops"] if op != "Relu6"]
    result = _times(rebuilt(node, [*node.inputs[:2], bias], fused_ops=fused).output, row)
    return ops.elementwise("Relu6", result) if "Relu6" in node.attrs["fused_ops"] else result


def _rows(node: Node, factors: Array) -> Value | None:
    """(f w) x = f (w x)"""
    return _times(node.output, factors) if factors.shape[-1] == 1 else None


def _picked(node: Node, factors: Array) -> Value | None:
    """(w f)[i] = w[i] f[i]"""
    table, indices = node.inputs
    depth = indices.shape[-1] or 0
    if factors.shape[:depth] == (1,) * depth:
        return _times(node.output, factors.reshape(factors.shape[depth:]))
    if factors.shape[:depth] != table.shape[:depth]:
        return None
    return _times(node.output, ops.apply("GatherNd", ops.const(factors, name="factors"), indices))


def _sliced(node: Node, factors: Array) -> Value | None:
    """(w f)[a:b] = w[a:b] f, where the slice takes every channel."""
    whole = all(size in (1, kept) for size, kept in zip(factors.shape, node.output.shape, strict=True))
    return _times(node.output, factors) if whole else None


# By op, and the weight's position among its operands.
RULES: dict[tuple[str, int], Callable[[Node, Array], Value | None]] = {
    **{(op, 1): _columns for op in ("Conv2D", "Conv3D", "_FusedConv2D", *DEPTHWISE, "MatMul", "_FusedMatMul")},
    ("MatMul", 0): _rows,
    ("GatherNd", 0): _picked,
    ("Slice", 0): _sliced,
}
