"""Remove what does nothing, and compute what is small and constant."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement, rewrite


@rewrite("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
def drop_identity(node: Node) -> Replacement:
    return node.inputs


@rewrite(*constants.EVALUATORS)
def fold_small_constants(node: Node) -> Value | None:
    if any(operand.op != "Const" for operand in node.inputs) or not constants.is_constant(node.output):
        return None
    return ops.const(constants.evaluate(node.output), name=constants.label(node.output))
