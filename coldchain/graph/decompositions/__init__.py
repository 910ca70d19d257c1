"""Ops in terms of simpler ones. A format lists the ops that it has, and gets the rest from here."""

from collections.abc import Collection

from coldchain.graph.decompositions import compounds
from coldchain.graph.decompositions.elementwise import ELEMENTWISE
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Rewrite, sparing_constants


def for_all_but(has: Collection[str]) -> list[Rewrite]:
    def decompose(node: Node) -> Value:
        return ELEMENTWISE[node.op](*node.inputs)

    rules = [Rewrite(tuple(ELEMENTWISE), decompose), *compounds.REWRITES]
    lacking = [Rewrite(tuple(op for op in rule.ops if op not in has), rule.apply) for rule in rules]
    return sparing_constants([*lacking, compounds.integer_product])
