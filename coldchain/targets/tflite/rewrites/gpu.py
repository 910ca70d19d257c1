"""Forms that the GPU delegate takes. Those in `FREE` cost the CPU nothing, so every static model gets them."""

import math

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewrites import layout, ranks
from coldchain.graph.rewriting import Replacement, Rewrite, sparing_constants
from coldchain.targets.tflite.rewrites import at_run_time

MAX_RANK = 4
# 2π as a sum. The first two parts have so few bits that their multiples up to 2^16 are exact.
TURN = (6.28125, 0.001937866210937500, -2.559031351023074e-06)


def _is_high(node: Node) -> bool:
    values = [*node.inputs, *node.outputs]
    return all(value.size for value in values) and max(value.rank for value in values) > MAX_RANK


@at_run_time(*ranks.LOWERERS)
def lower_rank_for_free(node: Node) -> Replacement:
    """Where the same one op does the work between reshapes, and so no number is moved twice."""
    results = ranks.LOWERERS[node.op](node, MAX_RANK) if _is_high(node) else None
    pending, working = [results] if isinstance(results, Value) else list(results or ()), set()
    while pending:
        if (value := pending.pop()) not in node.inputs and not constants.is_constant(value):
            working |= set() if value.op == "Reshape" else {value.node}
            pending += value.node.inputs
    return results if len(working) <= 1 else None


@at_run_time(*ranks.LOWERERS)
def lower_rank(node: Node) -> Replacement:
    return ranks.LOWERERS[node.op](node, MAX_RANK) if _is_high(node) else None


def within_a_turn(x: Value) -> Value:
    """An angle less its whole turns, right up to 400,000. The GPU has no exact kernel to leave it to."""
    turns = ops.elementwise("Floor", ops.add(ops.mul(x, 1 / math.tau), 0.5))
    for part in TURN:
        x = ops.sub(x, ops.mul(turns, part))
    return x


FREE: list[Rewrite] = [lower_rank_for_free, *sparing_constants([layout.as_reshape, layout.merge_reshapes])]
NEEDED: list[Rewrite] = [lower_rank]
