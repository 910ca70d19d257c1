"""Flax Linen modules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import linen

from coldchain.sources.checkpoints.tensors import Tree
from coldchain.sources.jax import matching, structure
from coldchain.sources.jax.adapter import Adapter

LEARNED = ("params", "batch_stats")  # other collections may be ones that only `init` writes


class Linen(Adapter):
    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        def initial(values: Sequence[Any]) -> Any:
            created = self.target.init(
                jax.random.key(0), *arguments(values), method=self.method(), **self.use.call_args
            )
            return linen.meta.unbox(created)

        abstract = jax.eval_shape(initial, inputs)
        self.layouts = {name: jax.tree.structure(tree) for name, tree in abstract.items()}
        wanted: matching.Wanted = {name: structure.shapes_by_path(tree) for name, tree in abstract.items()}
        optional = wanted.keys() - LEARNED
        found = matching.match(self.use.saved, self.use.select, wanted, optional, self.use.uses_all_weights)
        return {name: list(leaves.values()) for name, leaves in found.items() if len(leaves) == len(wanted[name])}

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        collections = {name: jax.tree.unflatten(self.layouts[name], leaves) for name, leaves in variables.items()}
        return self.target.apply(collections, *arguments, method=self.method(), **self.use.call_args)
