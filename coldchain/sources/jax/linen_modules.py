"""Flax Linen modules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import linen, traverse_util

from coldchain.sources.checkpoints.tensors import Tree, nest
from coldchain.sources.jax import matching
from coldchain.sources.jax.models import NO_CHECKPOINT, Model

LEARNED = ("params", "batch_stats")  # other collections may be ones that only `init` writes


class Linen(Model):
    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        def initial(values: Sequence[Any]) -> Any:
            created = self.target.init(
                jax.random.key(0), *arguments(values), method=self.method(), **self.use.call_args
            )
            return linen.meta.unbox(created)

        wanted = {
            collection: {
                path: leaf.shape for path, leaf in traverse_util.flatten_dict(tree).items() if hasattr(leaf, "shape")
            }
            for collection, tree in jax.eval_shape(initial, inputs).items()
        }
        saved = None if self.use.saved is NO_CHECKPOINT else self.use.saved
        optional = wanted.keys() - LEARNED
        found = matching.match(saved, self.use.select, wanted, optional, refuse_extra=self.use.uses_all_weights)
        return nest(((collection, *path), leaf) for collection in found for path, leaf in found[collection].items())

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        return self.target.apply(variables, *arguments, method=self.method(), **self.use.call_args)
