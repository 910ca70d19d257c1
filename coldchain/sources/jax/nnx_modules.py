"""Flax NNX modules: built without their initial weights where that can be done, and run in evaluation mode."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from coldchain.sources.checkpoints.tensors import Tree, TreePath
from coldchain.sources.jax import matching, structure
from coldchain.sources.jax.adapter import Adapter, Use

RANDOM, CONSTANTS = "rngs", "constants"  # a checkpoint may lack these two groups of state


@dataclass(frozen=True)
class Blueprint:
    module: Any  # its arrays may be abstract
    build: Callable[[int], Any]  # a real one, from a seed

    @staticmethod
    def of(thing: Any, args: dict[str, Any], is_built: bool) -> "Blueprint":
        def build(seed: int) -> Any:
            if is_built:
                return nnx.clone(thing)
            parameters = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
            takes_rngs = "rngs" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())
            return thing(**args | ({"rngs": nnx.Rngs(seed)} if takes_rngs else {}))

        module = None
        with suppress(Exception):  # a constructor may need real values; one that is at fault fails again below
            module = None if is_built else nnx.eval_shape(partial(build, 0))
        if module is None or _holds_tracers(module):
            module = build(0)
        module.eval()
        return Blueprint(module, build)


class Nnx(Adapter):
    def __init__(self, target: Blueprint, use: Use) -> None:
        super().__init__(target.module, use)
        self.build = target.build
        self.graph, state = nnx.split(target.module)
        flat, self.layout = jax.tree_util.tree_flatten_with_path(state)
        self.leaves = {_path(keys): leaf for keys, leaf in flat}
        self.groups = [_group(item) for _, item in nnx.to_flat_state(state) for _ in jax.tree.leaves(item)]

    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        wanted: matching.Wanted = {"params": {}}
        for (path, leaf), group in zip(self.leaves.items(), self.groups, strict=True):
            wanted.setdefault(group, {})[path] = None if group == RANDOM else np.shape(leaf)
        saved = self.use.saved
        found = matching.match(saved, self.use.select, wanted, {RANDOM, CONSTANTS}, refuse_extra=True, shared_root=True)
        values = {path: leaf for group in found.values() for path, leaf in group.items()}
        if lacking := wanted.get(CONSTANTS, {}).keys() - values.keys():
            values |= self._constants(lacking)
        return [values.get(path) for path in self.leaves]

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        triples = zip(variables, self.leaves.values(), self.groups, strict=True)
        leaves = [_random_state(value, like) if group == RANDOM else _array(value) for value, like, group in triples]
        module = nnx.merge(self.graph, jax.tree.unflatten(self.layout, leaves))
        return self.method()(module, *arguments, **self.use.call_args)

    def _constants(self, paths: set[TreePath]) -> dict[TreePath, Any]:
        """Plain array attributes that were not saved. They are constants only if the seed does not change them."""

        def arrays(seed: int) -> dict[TreePath, Any]:
            flat, _ = jax.tree_util.tree_flatten_with_path(nnx.state(self.build(seed)))
            return {_path(keys): np.asarray(leaf) for keys, leaf in flat if _path(keys) in paths}

        first, second = arrays(0), arrays(1)
        if random := [path for path in first if first[path].tobytes() != second[path].tobytes()]:
            raise matching.mismatch({"missing": ["/".join(path) for path in random]})
        return first


def _holds_tracers(module: Any) -> bool:
    """NNX takes an array that is made while tracing for a static attribute, and leaves it behind."""
    attributes = [vars(node) for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]
    return any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(attributes, lambda x: isinstance(x, nnx.Module))
    )


def _path(keys: Sequence[Any]) -> TreePath:
    """Without the last step, from a variable to its value."""
    return structure.path_of(keys[:-1] if isinstance(keys[-1], jax.tree_util.GetAttrKey) else keys)


def _group(item: Any) -> str:
    if not isinstance(item, nnx.Variable):
        return CONSTANTS
    groups = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.RngState: RANDOM}
    return next((name for kind, name in groups.items() if isinstance(item, kind)), type(item).__name__.lower())


def _array(value: Any) -> Any:
    return jnp.asarray(value) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else value


def _random_state(saved: Any, like: Any) -> Any:
    """A saved key or count if there is one, in whichever form it was saved, and otherwise a fixed one."""
    if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.zeros(like.shape, like.dtype) if saved is None else jnp.asarray(saved, like.dtype)
    if getattr(saved, "dtype", None) == jnp.uint32 and saved.shape == (*like.shape, 2):
        return jax.random.wrap_key_data(saved, impl="threefry2x32")
    is_key = isinstance(saved, jax.Array) and jnp.issubdtype(saved.dtype, jax.dtypes.prng_key)
    return saved if is_key else jnp.broadcast_to(jax.random.key(0), like.shape)
