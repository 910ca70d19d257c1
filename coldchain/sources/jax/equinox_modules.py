"""Equinox modules, with or without state, in inference mode."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import equinox
import jax
import numpy as np

from coldchain.core.errors import ColdchainError
from coldchain.sources.checkpoints.equinox_files import Leaves
from coldchain.sources.checkpoints.tensors import Tensor, Tree
from coldchain.sources.jax import matching, structure
from coldchain.sources.jax.adapter import Adapter, Use, needs_key


class Skeleton:
    """A module and its state, whose leaves the checkpoint replaces."""

    def __init__(self, built: Any, is_trained: bool) -> None:
        self.is_trained = is_trained  # or at least not known to hold initial values
        parts = jax.tree.leaves(built, lambda part: isinstance(part, equinox.nn.StateIndex))
        if isinstance(built, equinox.Module) and any(isinstance(part, equinox.nn.StateIndex) for part in parts):
            built = equinox.nn.delete_init_state(built), equinox.nn.State(built)
        self.module = built[0] if isinstance(built, tuple) else built
        flat, self.layout = jax.tree_util.tree_flatten_with_path(built)
        self.paths = [structure.path_of(keys) for keys, _ in flat]
        self.leaves = [leaf for _, leaf in flat]
        self._restored: list[Any] | None = None

    def restored(self, use: Use) -> list[Any]:
        """For each leaf, what the checkpoint has for it, or None. All entry points get the same tensors."""
        if self._restored is None:
            if isinstance(use.saved, Leaves):
                self._restored = self._in_order(use.saved)
            elif use.saved is None and self.is_trained:
                self._restored = [None] * len(self.leaves)
            else:
                pairs = zip(self.paths, self.leaves, strict=True)
                wanted: matching.Wanted = {"params": {path: x.shape for path, x in pairs if equinox.is_array(x)}}
                found = matching.match(use.saved, use.select, wanted, (), refuse_extra=True).get("params", {})
                self._restored = [found.get(path) for path in self.paths]
        return self._restored

    def _in_order(self, saved: Leaves) -> list[Any]:
        """Python's numbers and flags are saved as well, as arrays."""
        places = [at for at, leaf in enumerate(self.leaves) if equinox.is_array_like(leaf)]
        names = ["/".join(self.paths[at]) for at in places]
        misshapen = [
            f"{name} is {list(tensor.shape)} but the model needs {list(np.shape(self.leaves[at]))}"
            for at, name, tensor in zip(places, names, saved, strict=False)
            if tensor.shape != np.shape(self.leaves[at])
        ]
        if misshapen or len(saved) != len(places):
            first = f" First, {misshapen[0]}." if misshapen else ""
            raise ColdchainError(
                f"The checkpoint does not fit the model: it has {len(saved)} leaves for its {len(places)}.{first} "
                "Build the module as it was when it was saved. One with state is saved as (model, state)."
            )

        def value(leaf: Any, name: str, tensor: Tensor) -> Any:
            return replace(tensor, name=name) if equinox.is_array(leaf) else type(leaf)(tensor.read().item())

        found = {at: value(self.leaves[at], name, x) for at, name, x in zip(places, names, saved, strict=True)}
        return [found.get(at) for at in range(len(self.leaves))]


class Equinox(Adapter):
    def __init__(self, target: Skeleton, use: Use) -> None:
        super().__init__(target.module, use)
        self.skeleton = target
        self.takes_one_row: bool | None = None

    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        return self.skeleton.restored(self.use)

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        leaves = [own if saved is None else saved for saved, own in zip(variables, self.skeleton.leaves, strict=True)]
        built = equinox.nn.inference_mode(jax.tree.unflatten(self.skeleton.layout, leaves))
        module, state = built if isinstance(built, tuple) else (built, None)
        call = partial(self._call, module, state)
        if self.takes_one_row is not None:
            return (jax.vmap(call, axis_name="batch") if self.takes_one_row else call)(*arguments)
        try:
            result, self.takes_one_row = jax.vmap(call, axis_name="batch")(*arguments), True
        except Exception as as_rows:
            try:
                result, self.takes_one_row = call(*arguments), False
            except Exception as whole:
                # A failure that is only about a dynamic size shows that the ranks were right.
                raise (whole if isinstance(whole, jax.errors.InconclusiveDimensionOperation) else as_rows) from None
        return result

    def _call(self, module: Any, state: Any, *inputs: Any) -> Any:
        self.method()
        method = getattr(module, self.use.method or "__call__")
        options = ({"key": jax.random.key(0)} if needs_key(method) else {}) | self.use.call_args
        if state is None:
            return method(*inputs, **options)
        is_named = "state" in inspect.signature(method).parameters
        result = method(*inputs, state=state, **options) if is_named else method(*inputs, state, **options)
        outputs = tuple(part for part in result if not isinstance(part, equinox.nn.State))
        return outputs[0] if len(outputs) == 1 else outputs
