"""Ops in terms of simpler ones. A format lists the ops that it has, and gets the rest from here."""

from collections.abc import Collection

from coldchain.graph.decompositions import complex_numbers, compounds, detection, sparse
from coldchain.graph.decompositions.elementwise import ELEMENTWISE
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Rewrite, sparing_constants


def for_all_but(has: Collection[str]) -> list[Rewrite]:
    def decompose(node: Node) -> Value:
        return ELEMENTWISE[node.op](*node.inputs)

    rules = [Rewrite(tuple(ELEMENTWISE), decompose), *compounds.REWRITES]
    return sparing_constants([*_lacking(rules, has), compounds.integer_product])


def larger_ops(has: Collection[str]) -> list[Rewrite]:
    """These come before a format's own passes, as they bring loops, wide integers and moves of strings."""
    rules = [*sparse.REWRITES, *detection.REWRITES, compounds.fake_quantize]
    return sparing_constants([*_lacking(rules, has), *complex_numbers.REWRITES])


def _lacking(rules: list[Rewrite], has: Collection[str]) -> list[Rewrite]:
    return [Rewrite(tuple(op for op in rule.ops if op not in has), rule.apply) for rule in rules]
