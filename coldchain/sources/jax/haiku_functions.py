"""Functions that Haiku has transformed, with or without state."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.core.units import listed
from coldchain.sources.checkpoints.tensors import Tensor, Tree, TreePath, leaves, map_leaves, tensors_of
from coldchain.sources.jax import matching, weights
from coldchain.sources.jax.adapter import Adapter

ONLY_FOR_TRAINING = ("hidden", "counter")  # of a moving average


class Haiku(Adapter):
    """`init` cannot say what is needed: with is_training=False, it fails on a batch norm. So `apply` is given all."""

    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        saved = matching.selected(self.use.saved, self.use.select)
        found = {matching.parts(path): leaf for path, leaf in leaves(saved) if leaf is not None}
        params, state = _roots(found, self._has_state)
        variables = [_by_module(found, params), _by_module(found, state)]
        if self.use.uses_all_weights:
            self._refuse_unused(variables, arguments, inputs)
        return variables

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        function = self.method()
        key = [jax.random.key(0)] if "rng" in list(inspect.signature(function).parameters)[:3] else []
        result = function(*variables[: 1 + self._has_state], *key, *arguments, **self.use.call_args)
        return result[0] if self._has_state else result

    def method(self) -> Any:
        functions, name = self.target.apply, self.use.method
        if callable(functions):
            if name:
                raise ConfigError(f"`method` is {name!r}, but the model is a single transformed function. Remove it.")
            return functions
        if not isinstance(functions, Mapping):
            functions = dict(zip(getattr(functions, "_fields", range(len(functions))), functions, strict=True))
        named = {str(key): function for key, function in functions.items()}
        if name not in named:
            raise ConfigError(
                f"The model is several transformed functions. Set `method` to one of: {', '.join(named)}."
            )
        return named[name]

    def input_classes(self) -> list[Any]:
        return []

    @property
    def _has_state(self) -> bool:
        return type(self.target).__name__.endswith("WithState")

    def _refuse_unused(self, variables: Tree, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Any) -> None:
        """Weights that are left over usually mean a model with fewer layers than was trained."""
        tensors = tensors_of(variables)

        def outputs(arrays: list[Any], values: list[Any]) -> Any:
            given = dict(zip(tensors, arrays, strict=True))
            filled = map_leaves(lambda leaf: given[leaf] if isinstance(leaf, Tensor) else leaf, variables)
            return self.apply(filled, arguments(values))

        jaxpr = jax.make_jaxpr(outputs)(list(map(weights.abstract, tensors)), inputs).jaxpr
        _, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        needed = {tensor for tensor, is_used in zip(tensors, used, strict=False) if is_used}
        extra = [
            "/".join(path)
            for path, leaf in leaves(variables[0])
            if leaf not in needed and path[-1] not in ONLY_FOR_TRAINING and matching.is_weight(path, leaf)
        ]
        if extra:
            raise ColdchainError(
                f"The checkpoint has weights that the model does not use: {listed(extra)}. Check source.model "
                "and source.args. If they are meant to be unused, name a function that calls `apply` instead."
            )


def _roots(found: dict[TreePath, Any], has_state: bool) -> tuple[TreePath, TreePath]:
    """Where the parameters and the state lie: under such names, as a pair, or together at the top."""
    above = {path[:depth] for path in found for depth in range(1, len(path) - 1)}
    named = [root for root in above if root[-1] == "params" and not matching.OPTIMIZER_STATE.intersection(root)]
    if not named:
        return (("0",), ("1",)) if ("0",) in above and (has_state or ("1",) in above) else ((), ())
    params, *rivals = sorted(named, key=lambda root: (len(root), root))
    if rivals and len(rivals[0]) == len(params):
        raise matching.ambiguous("params", [params, *rivals])
    beside = sorted(root for root in above if root[:-1] == params[:-1] and root[-1].endswith("state"))
    return params, next((root for root in beside if root[-1] not in matching.OPTIMIZER_STATE), params)


def _by_module(found: dict[TreePath, Any], root: TreePath) -> dict[str, dict[str, Any]]:
    """Haiku has two levels, however often a file's keys were split at the slashes within its modules' names."""
    modules: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, leaf in found.items():
        if path[: len(root)] == root and len(path) > len(root) + 1:
            modules["/".join(path[len(root) : -1])][path[-1]] = leaf
    return dict(modules)
