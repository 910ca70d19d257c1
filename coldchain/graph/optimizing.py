"""The optimize stage, up to where formats part ways."""

from coldchain.graph import rewriting
from coldchain.graph.ir import Model
from coldchain.graph.rewrites import cleanup

REWRITES = [cleanup.drop_identity, cleanup.fold_small_constants]


def optimize(model: Model) -> None:
    rewriting.apply(model, REWRITES)
