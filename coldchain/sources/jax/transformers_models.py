"""The Flax classes of transformers 4, with weights that Flax or PyTorch saved."""

import inspect
import json
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import transformers
from flax.core import unfreeze
from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

from coldchain.core.errors import ColdchainError
from coldchain.sources.checkpoints.tensors import Tensor, Tree
from coldchain.sources.jax import matching, structure, weights
from coldchain.sources.jax.adapter import Adapter


def _clip(x: Any, /, *bounds: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Any:
    """T5 calls `jnp.clip` with names that JAX has dropped since the last transformers with Flax classes."""
    old = {name: bound for name, bound in (("min", a_min), ("max", a_max)) if bound is not None}
    return jax.numpy.clip(x, *bounds, **named, **old)


def _mend_t5(kind: Any) -> None:
    library = sys.modules[kind.__module__]
    if library.__name__.startswith("transformers.") and library.__name__.endswith("t5"):
        vars(library)["jnp"] = SimpleNamespace(**vars(jax.numpy) | {"clip": _clip})


def build(kind: Any, args: dict[str, Any], described: bytes | None) -> Any:
    """Without weights. `args` override the config's fields, and the rest are for the class."""
    if described is None and not args:
        raise ColdchainError(
            f"{kind.__name__} needs the model's config.json, and there is none beside the checkpoint. Point "
            "source.checkpoint at what `save_pretrained` wrote, or give the config's fields as source.args."
        )
    fields = json.loads(described) if described else {}
    config_class = getattr(kind, "config_class", None) or transformers.CONFIG_MAPPING[(fields | args)["model_type"]]
    config, options = config_class.from_dict(fields, return_unused_kwargs=True, **args)
    options = {name: value for name, value in options.items() if name in args and name != "model_type"}
    kind = kind._model_mapping[type(config)] if hasattr(kind, "_model_mapping") else kind
    for base in kind.__mro__:
        _mend_t5(base)
    return kind(config, _do_init=False, **options)


class Transformers(Adapter):
    def variables(self, arguments: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]) -> Tree:
        if self.use.saved is None and self.target._is_initialized:
            return None
        self.shapes = unfreeze(self.target.params_shape_tree)
        wanted = structure.shapes_by_path(self.shapes)
        saved = matching.selected(self.use.saved, self.use.select)
        if not isinstance(saved, dict) or not any(str(name).endswith(".weight") for name in saved):
            # Heads that this class lacks are no mistake.
            found = matching.match(self.use.saved, self.use.select, {"params": wanted}, (), refuse_extra=False)
            return list(found["params"].values())
        tensors = {name: tensor for name, tensor in saved.items() if isinstance(tensor, Tensor)}
        abstract = {name: weights.abstract(tensor) for name, tensor in tensors.items()}
        if missing := wanted.keys() - structure.shapes_by_path(jax.eval_shape(self._from_pytorch, abstract)).keys():
            raise matching.mismatch({"missing": sorted(map("/".join, missing))})
        return tensors

    def apply(self, variables: Tree, arguments: list[Any]) -> Any:
        method, options = self.method(), dict(self.use.call_args)
        if isinstance(variables, dict):
            flat = jax.tree.leaves_with_path(self._from_pytorch(variables))
            converted = {structure.path_of(keys): leaf for keys, leaf in flat}
            variables = [converted[path] for path in structure.shapes_by_path(self.shapes)]
        if variables is not None:
            options["params"] = jax.tree.unflatten(jax.tree.structure(self.shapes), variables)
        if set(self.use.input_names) <= inspect.signature(method).parameters.keys():
            return method(self.target, **dict(zip(self.use.input_names, arguments, strict=True)), **options)
        return method(self.target, *arguments, **options)

    def _from_pytorch(self, tensors: dict[str, Any]) -> Any:
        """The library's own renaming and transposing, which the trace records."""
        model = SimpleNamespace(params=self.shapes, base_model_prefix=self.target.base_model_prefix)
        return convert_pytorch_state_dict_to_flax(dict(tensors), model)
