"""Linen checks each parameter's shape by tracing its initializer, which is half of the time to trace a model."""

from typing import Any

import jax
from flax.core import Scope

_checked_param = Scope.param


def spare_plain_checks() -> None:
    Scope.param = _param


def _param(scope: Scope, name: str, initializer: Any, *arguments: Any, **options: Any) -> Any:
    """An initializer that is asked for the very shape that the parameter has need not be traced."""
    value, asked = scope.get_variable("params", name), arguments[0] if arguments else None
    is_plain = isinstance(asked, tuple | list) and all(isinstance(size, int) for size in asked)
    if is_plain and isinstance(value, jax.Array) and value.shape == tuple(asked):  # type: ignore[arg-type]
        scope.reserve(name, "params")
        return value
    return _checked_param(scope, name, initializer, *arguments, **options)
