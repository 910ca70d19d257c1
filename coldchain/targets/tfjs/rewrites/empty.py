"""Tensors without elements. Given one, wasm's kernels fail or leave their results unwritten."""

import math

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.rewriting import Replacement, rewrite
from coldchain.graph.table import REDUCTIONS
from coldchain.targets.tfjs import catalog

SUMS = ("Sum", "MatMul", "BatchMatMulV2", "ScatterNd", "Conv2D", "Conv2DBackpropInput", "DepthwiseConv2dNative", "Pad")
OVER_NOTHING = {
    **dict.fromkeys((*SUMS, "Any"), 0.0),
    "Prod": 1,
    "All": 1,
    "Mean": math.nan,
    "Max": -math.inf,
    "Min": math.inf,
}
KEPT = {"Placeholder", "Const", "StatelessWhile", "StatelessIf"}

FILTERING = ("Where", "StringSplit", "NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5")


@rewrite(*sorted({*catalog.ATTRIBUTES, *OVER_NOTHING, "ReverseV2"} - KEPT))
def empty_result(node: Node) -> Replacement:
    if any(value.size != 0 for value in node.outputs):
        return None
    return [ops.const(np.empty(value.fixed_shape or ()), value.dtype) for value in node.outputs]


@rewrite(*OVER_NOTHING)
def over_nothing(node: Node) -> Value | None:
    """A reduction over no elements gives its identity."""
    result, identity = node.output, OVER_NOTHING[node.op]
    if node.inputs[0].size != 0 or result.fixed_shape is None:
        return None
    if result.dtype == "int32":
        identity = np.clip(identity, -(2**31), 2**31 - 1)
    return ops.apply("Fill", ops.vector(result.fixed_shape), ops.const(identity, result.dtype))


@rewrite(*REDUCTIONS)
def over_no_axes(node: Node) -> Value | None:
    return node.inputs[0] if constants.integers(node.inputs[1]) == [] else None


def pad_filtered(model: Model) -> None:
    """TF.js will not gather even nothing from an empty tensor, so a list that may be empty gets a spare row."""
    for graph in [graph for entry in model.entries.values() for graph in entry.graphs()]:
        filtered: set[Node] = set()
        for node in graph.nodes():
            if node.op in FILTERING or any(x.node in filtered for x in node.inputs):
                filtered.add(node)
            x = node.inputs[0] if node.op in ("GatherV2", "GatherNd") and node.inputs[1].size is None else None
            by_rows = x and (node.op == "GatherNd" or constants.scalar(node.inputs[2]) == 0)
            if x and by_rows and x.node in filtered and x.dtype != "string" and (x.inferred_shape or [0])[0] is None:
                widths = [[0, int(axis == 0)] for axis in range(x.rank)]
                node.inputs[0] = ops.apply("Pad", x, ops.const(widths, "int32"))


REWRITES = [empty_result, over_nothing, over_no_axes]
