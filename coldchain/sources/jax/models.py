"""What `source.model` names: a function, a module of Flax, Equinox, Haiku or transformers, a class or a factory."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax

from coldchain.config.schema import Config
from coldchain.core.errors import ConfigError
from coldchain.core.records import Snapshot
from coldchain.sources import fetching, user_code
from coldchain.sources.checkpoints.tensors import Tree
from coldchain.sources.jax import matching, structure
from coldchain.sources.jax.adapter import Adapter, Use, needs_key
from coldchain.sources.jax.haiku_functions import Haiku
from coldchain.sources.listing import look_up
from coldchain.store.filesystems import open_url

LIBRARIES = (
    ("linen", ("flax.linen", "Module")),
    ("nnx", ("flax.nnx", "Module")),
    ("haiku", ("haiku", "Transformed", "TransformedWithState", "MultiTransformed", "MultiTransformedWithState")),
    ("transformers", ("transformers.modeling_flax_utils", "FlaxPreTrainedModel")),
    ("transformers", ("transformers.models.auto.auto_factory", "_BaseAutoModelClass")),
)


class Function(Adapter):
    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        if self.use.method:
            raise ConfigError(f"`method` is {self.use.method!r}, but the model is a function, not a module. Remove it.")
        return [] if self.use.saved is None else [matching.selected(self.use.saved, self.use.select)]

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        return self.target(*variables, *arguments, **self.use.call_args)

    def input_classes(self) -> list[Any]:
        return structure.annotated_classes(self.target, skip=0 if self.use.saved is None else 1)


def load(config: Config, saved: Tree, snapshot: Snapshot) -> dict[str, Adapter]:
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
            built[reference] = _built(reference, source.args, is_own, partial(_beside, source.url, snapshot))
        kind, target = built[reference]
        inherits = not (is_own and kind is Function)  # a module's method and arguments mean nothing to a function
        method = entry.method or (source.method if inherits else None)
        call_args = entry.call_args if entry.call_args is not None else source.call_args if inherits else {}
        uses_all = uses_all_weights and not is_own
        use = Use(saved, source.select, method, call_args, uses_all, tuple(entry.inputs), reference)
        models[name] = kind(target, use)
    return models


def is_flax(thing: Any, api: str) -> bool:
    return _library_of(thing) == api


def _is(thing: Any, module: str, *classes: str) -> bool:
    """Whether it is one of these classes, or an instance. A library that the model does not use is never imported."""
    library = sys.modules.get(module)
    kind = thing if isinstance(thing, type) else type(thing)
    return library is not None and issubclass(kind, tuple(getattr(library, name) for name in classes))


def _library_of(thing: Any) -> str | None:
    if _is(thing[0] if type(thing) is tuple and len(thing) == 2 else thing, "equinox", "Module"):  # with its state
        is_function = type(thing).__module__.startswith("equinox._")  # as filter_jit and filter_vmap wrap one
        return None if is_function else "equinox"
    return next((name for name, (module, *classes) in LIBRARIES if _is(thing, module, *classes)), None)


def _built(
    reference: str, args: dict[str, Any] | None, is_own: bool, beside: Callable[[str], bytes | None]
) -> tuple[type[Adapter], Any]:
    thing, short = user_code.load(reference), Path(reference).name
    is_class, library = isinstance(thing, type), _library_of(thing)
    is_module = bool(library) and not is_class
    if args and is_module and not is_own:
        raise ConfigError(f"{short} is a module that is already built, so source.args would be ignored. Remove them.")
    is_factory = args is not None and callable(thing) and not is_module and (not is_own or _accepts(thing, args))
    with user_code.running(f"Building {short}", reference):
        if library == "nnx" or (is_factory and "flax.nnx" in sys.modules and _takes_rngs(thing)):
            from coldchain.sources.jax import nnx_modules

            return nnx_modules.Nnx, nnx_modules.Blueprint.of(thing, args or {}, is_module)
        is_untrained = is_class or needs_key(thing)
        if library == "transformers" and is_class:
            from coldchain.sources.jax import transformers_models

            thing = transformers_models.build(thing, args or {}, beside("config.json"))
        elif is_class or is_factory:
            key = {"key": jax.random.key(0)} if "equinox" in sys.modules and needs_key(thing) else {}
            thing = thing(**key | (args or {}))
        if adapted := _adapted(thing, is_untrained and not is_module):
            return adapted
    if not callable(thing):
        raise ConfigError(f"{short} gives a {type(thing).__name__}. Name a function, a module or a module class.")
    return Function, thing


def _adapted(thing: Any, is_untrained: bool) -> tuple[type[Adapter], Any] | None:
    match _library_of(thing):
        case "nnx":
            from coldchain.sources.jax import nnx_modules

            return nnx_modules.Nnx, nnx_modules.Blueprint.of(thing, {}, is_built=True)
        case "linen":
            from coldchain.sources.jax.linen_modules import Linen

            return Linen, thing
        case "equinox":
            from coldchain.sources.jax.equinox_modules import Equinox, Skeleton

            return Equinox, Skeleton(thing, is_trained=not is_untrained)
        case "haiku":
            return Haiku, thing
        case "transformers":
            from coldchain.sources.jax.transformers_models import Transformers

            return Transformers, thing
    return None


def _beside(url: str | None, snapshot: Snapshot, name: str) -> bytes | None:
    """A small file in the folder that the checkpoint was taken from, if it is there."""
    if url is None:
        return None
    with fetching.explained(url), suppress(FileNotFoundError):
        root = look_up(*open_url(url))
        taken = look_up(root.filesystem, f"{root.path}/{snapshot.chosen}") if snapshot.chosen else root
        return taken.sibling(name).read()
    return None


def _accepts(function: Any, args: dict[str, Any]) -> bool:
    """An entry point's own function is a factory only if `source.args` are all that it needs."""
    try:
        inspect.signature(function).bind(**args)
    except (TypeError, ValueError):
        return False
    return True


def _takes_rngs(function: Any) -> bool:
    return "rngs" in inspect.signature(function).parameters
