"""Linen checks each parameter's shape by tracing its initializer, which is half of the time to trace a model.

Layers repeat, so a check that has passed is not made again for an equal initializer, arguments and shape.
"""

from collections.abc import Hashable
from contextlib import suppress
from types import FunctionType
from typing import Any

import jax
import numpy as np
from flax.core import Scope

DEEPEST = 4  # of initializers that are made from others

_param = Scope.param
_passed: set[Hashable] = set()


def remember_afresh() -> None:
    _passed.clear()
    Scope.param = _param_checked_once  # type: ignore[method-assign]


def _param_checked_once(scope: Scope, name: str, initializer: Any, *arguments: Any, **options: Any) -> Any:
    value, key = scope.get_variable("params", name), None
    if isinstance(value, jax.Array) and not options.keys() - {"unbox"}:
        with suppress(ValueError):  # of a closure that is not filled yet
            key = _plain((initializer, arguments, value.shape), DEEPEST)
    if key in _passed:
        scope.reserve(name, "params")
        return value
    value = _param(scope, name, initializer, *arguments, **options)
    _passed.update([key] if key else [])
    return value


def _plain(item: Any, depth: int) -> Hashable | None:
    """All that decides what a function of plain values gives. None for anything else, such as a dynamic size."""
    if item is None or isinstance(item, int | float | str | type | np.dtype):
        return type(item), item
    if isinstance(item, FunctionType) and depth:
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        held = _plain((cells, item.__defaults__, [*(item.__kwdefaults__ or {}).items()]), depth - 1)
        return held and (item.__code__, id(item.__globals__), held)
    parts = tuple(_plain(part, depth) for part in item) if isinstance(item, tuple | list) else (None,)
    return None if None in parts else (tuple, parts)
