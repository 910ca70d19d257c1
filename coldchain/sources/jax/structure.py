"""Between a release's flat, named tensors and the nested values that a model takes and returns."""

import dataclasses
import inspect
import typing
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.sources.names import NamePath, flat_names

LONE_OUTPUT = "output"


def nested_inputs(declared: Mapping[str, Any], values: Iterator[Any], classes: list[Any], as_fields: bool) -> list[Any]:
    """The model's arguments. A group is its parameter's annotated class, a tuple if it is numbered, or a dict."""

    def build(group: Any, kind: Any) -> Any:
        if not isinstance(group, Mapping):
            return next(values)
        hints = _hints(kind)
        members = {key: build(member, hints.get(key)) for key, member in group.items()}
        if members.keys() == set(map(str, range(len(members)))):
            ordered = [members[str(index)] for index in range(len(members))]
            return kind(*ordered) if _is_record(kind) else tuple(ordered)
        if _is_record(kind):
            return kind(**members)
        return _fields_class(tuple(members))(*members.values()) if as_fields else members

    return [
        build(group, kind) for group, kind in zip(declared.values(), classes + [None] * len(declared), strict=False)
    ]


def annotated_classes(function: Callable[..., Any], skip: int) -> list[Any]:
    """What each parameter after the first `skip` is annotated with, or None."""
    with suppress(TypeError, ValueError):  # not every callable has a signature
        hints = _hints(function)
        return [hints.get(name) for name in inspect.signature(function).parameters][skip:]
    return []


def named_outputs(result: Any, selection: dict[str, str] | None) -> dict[str, Any]:
    found = list(leaves(result))
    if not found:
        raise ColdchainError("The model returns nothing. Return an array, or a tuple or dict of arrays.")
    is_unnamed = isinstance(result, list | tuple) and not hasattr(result, "_fields")
    paths = [(LONE_OUTPUT, *path) if is_unnamed or not path else path for path, _ in found]
    outputs = dict(zip(flat_names(paths), (leaf for _, leaf in found), strict=True))
    selection = selection or {name: name for name in outputs}
    for name in selection.values():
        if name not in outputs:
            raise ConfigError(f"`outputs` asks for {name!r}, but the model's outputs are: {', '.join(outputs)}.")
    return {new: _as_array(old, outputs[old]) for new, old in selection.items()}


def path_of(keys: Sequence[Any]) -> NamePath:
    return tuple(jax.tree_util.keystr([key], simple=True) for key in keys)


def shapes_by_path(tree: Any) -> dict[NamePath, Any]:
    return {path_of(keys): leaf.shape for keys, leaf in jax.tree.leaves_with_path(tree)}


def leaves(value: Any, path: NamePath = ()) -> Iterator[tuple[NamePath, Any]]:
    """Unlike JAX, this also looks into mappings and dataclasses that are not registered as pytrees."""
    if isinstance(value, Mapping):
        children = [(str(key), child) for key, child in value.items()]
    elif not jax.tree_util.all_leaves([value]):
        flat, _ = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda child: child is not value)
        children = [(path_of(keys)[0], child) for keys, child in flat]
    elif dataclasses.is_dataclass(value):
        children = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        yield path, value
        return
    for key, child in children:
        yield from leaves(child, (*path, key))


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    is_numeric = isinstance(value, jax.Array | np.ndarray | np.number | np.bool_ | int | float | complex)
    if not is_numeric and not jax.export.is_symbolic_dim(value):
        raise ColdchainError(f"The output {name!r} is a {type(value).__name__}. Leave it out with `outputs`.")
    return jnp.asarray(value)


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def _hints(owner: Any) -> dict[str, Any]:
    with suppress(NameError, TypeError, AttributeError):  # names that exist only for type checkers
        return typing.get_type_hints(owner)
    return {}


@cache
def _fields_class(keys: tuple[str, ...]) -> Any:
    """Stands in for a named tuple or dataclass that no annotation names, or for a dict within one."""

    class Fields(namedtuple("Fields", keys, rename=True)):  # type: ignore[misc]
        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(keys.index(key) if isinstance(key, str) else key)

    return Fields
