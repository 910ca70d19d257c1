"""JAX wraps negative indices, clamps them, and gives NaN for those out of range. None of that is needed for an index
that is in range whatever the inputs are, such as a position or one that is clipped."""

import operator

from coldchain.graph import bounds, ops, rewriting
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.rewriting import Rewrite, either_order, rewrite

ORDERINGS = {"Less": operator.lt, "LessEqual": operator.le, "Greater": operator.gt, "GreaterEqual": operator.ge}


def drop_settled(model: Model) -> None:
    for graph in model.graphs():
        rewriting.sweep(graph, [_settling(bounds.Analysis(graph))])


def _settling(found: bounds.Analysis) -> Rewrite:
    @rewrite(*ORDERINGS, "Equal", "Maximum", "Minimum", "SelectV2")
    def drop_settled_guard(node: Node) -> Value | None:
        if node.op == "SelectV2":
            condition = node.inputs[0]
            if condition.op not in ("BroadcastTo", "Const"):
                return None
            (low, high), shape = found[condition], node.output.shape
            chosen = node.inputs[1 if low else 2]
            return chosen if low == high and chosen.shape == shape else None
        if node.inputs[0].dtype != "int32":
            return None
        if node.op in ("Maximum", "Minimum"):
            for x, bound in either_order(node):
                lower, higher = (bound, x) if node.op == "Maximum" else (x, bound)
                if bound.size == 1 and x.shape == node.output.shape and found[lower].high <= found[higher].low:
                    return x
            return None
        a, b = node.inputs
        if node.op == "Equal":
            answers = {True} if a is b else set()
        else:
            answers = {ORDERINGS[node.op](x, y) for x in found[a] for y in found[b]}
        if len(answers) != 1 or not (a.shape == node.output.shape and (a is b or b.size == 1)):
            return None
        return ops.broadcast_to(ops.const(answers.pop()), ops.sizes(a))

    return drop_settled_guard
