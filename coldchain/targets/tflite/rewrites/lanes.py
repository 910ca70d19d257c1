"""A GPU holds channels in fours, and fills the last four with zeros. An op that has no value at zero leaves NaN or
infinity there, which spoils the next op that sums over channels."""

import math

import numpy as np

from coldchain.graph import blocks, constants, ops, rewriting
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.rewriting import Replacement, Rewrite
from coldchain.graph.table import LINEAR_LAYERS, REDUCTIONS
from coldchain.targets.tflite.rewrites import at_run_time

LANES = 4
# The operand that must not be zero.
SINGULAR = {"RealDiv": 1, "Div": 1, "FloorDiv": 1, "FloorMod": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Rsqrt": 0}
SUMMING = (*LINEAR_LAYERS, *REDUCTIONS, "BatchMatMulV2", "Softmax", "LogSoftmax")


def keep_finite(model: Model) -> None:
    rewriting.apply(model, [multiply_by_reciprocals])
    for graph in model.entries.values():
        rewriting.sweep(graph, [_clearing(graph)])


@at_run_time("RealDiv")
def multiply_by_reciprocals(node: Node) -> Value | None:
    """As in an image's (x - mean) / deviation."""
    x, divisors = node.inputs[0], constants.literal(node.inputs[1])
    if divisors is None or divisors.size == 1 or not _has_spare_lanes(node.output):
        return None
    return ops.mul(x, 1 / divisors) if ((np.abs(divisors) > 1e-4) & (np.abs(divisors) < 1e4)).all() else None


def _clearing(graph: Graph) -> Rewrite:
    spoilt: set[Value] = set()
    for node in graph.nodes():
        if node.outputs and _has_spare_lanes(node.output) and not constants.is_constant(node.output):
            alike = [x for x in node.inputs if (x.inferred_shape or ())[-1:] == node.output.shape[-1:]]
            if node.op in SINGULAR and node.inputs[SINGULAR[node.op]] in alike:
                spoilt.add(node.output)
            elif node.op not in SUMMING and spoilt.intersection(alike):
                spoilt.update(node.outputs)

    @at_run_time(*SUMMING)
    def clear_spare_lanes(node: Node) -> Replacement:
        operands = [_cleared(x) if x in spoilt else x for x in node.inputs]
        return None if operands == node.inputs else ops.rebuilt(node, operands).outputs

    return clear_spare_lanes


def _has_spare_lanes(x: Value) -> bool:
    return x.dtype == "float32" and bool(x.fixed_shape) and bool((x.shape[-1] or 0) % LANES)


def _cleared(x: Value) -> Value:
    """Copies of it fill whole fours. Padding does not always clear them."""
    channels = x.shape[-1] or 0
    return blocks.along(ops.concat([x] * (LANES // math.gcd(channels, LANES)), -1), x.rank - 1, range(channels))
