"""What `source.model` names: a function, a Linen or NNX module, a module class or a factory."""

import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from coldchain.config.schema import Config
from coldchain.core.errors import ConfigError
from coldchain.sources import user_code
from coldchain.sources.checkpoints.tensors import Tree
from coldchain.sources.jax import matching, structure
from coldchain.sources.jax.adapter import Adapter, Use


class Function(Adapter):
    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        if self.use.method:
            raise ConfigError(f"`method` is {self.use.method!r}, but the model is a function, not a module. Remove it.")
        return [] if self.use.saved is None else [matching.selected(self.use.saved, self.use.select)]

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        return self.target(*variables, *arguments, **self.use.call_args)

    def input_classes(self) -> list[Any]:
        return structure.annotated_classes(self.target, skip=0 if self.use.saved is None else 1)


def load(config: Config, saved: Tree) -> dict[str, Adapter]:
    """The model of each entry point."""
    source, entries = config.source, config.entries
    uses_all_weights = not source.method and not any(entry.method for entry in entries.values())
    built: dict[str, Any] = {}
    models = {}
    for name, entry in entries.items():
        if not (reference := entry.model or source.model):
            raise ConfigError(f"The entry point {name} has no model. Set source.model to FILE.py:NAME.")
        is_own = reference != source.model
        if reference not in built:
            built[reference] = _built(reference, source.args, is_own)
        kind, target = built[reference]
        inherits = not (is_own and kind is Function)  # a module's method and arguments mean nothing to a function
        method = entry.method or (source.method if inherits else None)
        call_args = entry.call_args if entry.call_args is not None else source.call_args if inherits else {}
        models[name] = kind(target, Use(saved, source.select, method, call_args, uses_all_weights and not is_own))
    return models


def is_flax(thing: Any, api: str) -> bool:
    """Whether it is a module or module class of `linen` or `nnx`. A model that uses neither never imports them."""
    flax = sys.modules.get(f"flax.{api}")
    return flax is not None and issubclass(thing if isinstance(thing, type) else type(thing), flax.Module)


def _built(reference: str, args: dict[str, Any] | None, is_own: bool) -> tuple[type[Adapter], Any]:
    thing, short = user_code.load(reference), Path(reference).name
    is_class = isinstance(thing, type)
    is_module = not is_class and (is_flax(thing, "linen") or is_flax(thing, "nnx"))
    if args and is_module and not is_own:
        raise ConfigError(f"{short} is a module that is already built, so source.args would be ignored. Remove them.")
    is_factory = args is not None and callable(thing) and not is_module and (not is_own or _accepts(thing, args))
    with user_code.running(f"Building {short}"):
        if is_flax(thing, "nnx") or (is_factory and "flax.nnx" in sys.modules and _takes_rngs(thing)):
            from coldchain.sources.jax import nnx_modules

            return nnx_modules.Nnx, nnx_modules.Blueprint.of(thing, args or {}, is_module)
        if is_class or is_factory:
            thing = thing(**(args or {}))
        if is_flax(thing, "nnx"):
            from coldchain.sources.jax import nnx_modules

            return nnx_modules.Nnx, nnx_modules.Blueprint.of(thing, {}, is_built=True)
    if is_flax(thing, "linen"):
        from coldchain.sources.jax.linen_modules import Linen

        return Linen, thing
    if not callable(thing):
        raise ConfigError(f"{short} gives a {type(thing).__name__}. Name a function, a Flax module or a module class.")
    return Function, thing


def _accepts(function: Any, args: dict[str, Any]) -> bool:
    """An entry point's own function is a factory only if `source.args` are all that it needs."""
    try:
        inspect.signature(function).bind(**args)
    except (TypeError, ValueError):
        return False
    return True


def _takes_rngs(function: Any) -> bool:
    return "rngs" in inspect.signature(function).parameters
