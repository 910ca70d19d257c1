"""Arithmetic on sizes, done while reading. A module computes its dynamic shapes with ordinary integer ops."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coldchain.sources.jax.lowering import compat

MOST_ELEMENTS = 64
RELATIONS = {"EQ": "==", "NE": "!=", "GE": ">=", "GT": ">", "LE": "<=", "LT": "<"}


@dataclass(frozen=True)
class Known:
    """A small tensor of integers or symbolic sizes."""

    items: Any  # an array of objects
    dtype: Any

    @staticmethod
    def of(items: Any, dtype: Any) -> "Known":
        if not isinstance(items, np.ndarray):  # NumPy would take a symbol for an array
            boxed = np.empty((), object)
            boxed[()] = items
            items = boxed
        return Known(items.astype(object), dtype)

    @property
    def is_symbolic(self) -> bool:
        return any(map(jax.export.is_symbolic_dim, self.items.flat))

    @property
    def overflows(self) -> bool:
        numbers = (item for item in self.items.flat if isinstance(item, int))
        return self.dtype.kind == "i" and any(abs(number) > np.iinfo(self.dtype).max for number in numbers)


def as_array(value: Any) -> Any:
    if not isinstance(value, Known):
        return value
    if not value.is_symbolic:
        return value.items.astype(value.dtype)
    return jnp.stack([jnp.asarray(item, value.dtype) for item in value.items.flat]).reshape(value.items.shape)


def as_arrays(values: Sequence[Any]) -> list[Any]:
    return list(map(as_array, values))


def can_be_known(dtype: Any, shape: Sequence[int]) -> bool:
    is_small = min(shape, default=0) >= 0 and np.prod(shape, dtype=float) <= MOST_ELEMENTS
    return bool(dtype.name in ("bool", "int32", "int64") and is_small)


def compare(direction: str, a: Any, b: Any) -> bool:
    """Raises where the bounds of the difference leave it open."""
    low, high = compat.bounds(a - b) if jax.export.is_symbolic_dim(a - b) else (a - b, a - b)
    answers = {getattr(operator, direction.lower())(gap, 0) for gap in (low, high, min(max(low, 0), high))}
    if len(answers) > 1:
        raise jax.errors.InconclusiveDimensionOperation(f"{a} {RELATIONS[direction]} {b}")
    return bool(answers.pop())


def _truncated(a: Any, b: Any) -> Any:
    return a // b if compare("GE", a, 0) == compare("GT", b, 0) else -(-a // b)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "divide": _truncated,
    "remainder": lambda a, b: a - b * _truncated(a, b),
    "maximum": jax.core.max_dim,
    "minimum": jax.core.min_dim,
    "clamp": lambda low, x, high: jax.core.min_dim(jax.core.max_dim(x, low), high),
    "select": lambda condition, a, b: a if condition else b,
    "and": operator.and_,
    "or": operator.or_,
}

# JAX's own functions, through which it divides sizes. Their bodies test signs, which a symbol may not show.
FUNCTIONS: dict[str, Callable[..., Sequence[Any]]] = {
    "divmod": divmod,
    "floor_divide": lambda a, b: [a // b],
    "remainder": lambda a, b: [a % b],
}


def evaluate(
    name: str, operands: Sequence[Known], attribute: Callable[[str], Any], shape: Any, dtype: Any
) -> Known | None:
    """The result of an op on known operands, if it can be told."""
    arrays = [operand.items for operand in operands]
    try:
        match name:
            case "reshape":
                items = arrays[0].reshape(shape)
            case "convert" if dtype.kind == "i":
                items = _each(lambda item: item + 0, arrays)
            case "concatenate":
                items = np.concatenate(arrays, attribute("dimension"))
            case "broadcast_in_dim" if arrays[0].size == 1:
                items = np.broadcast_to(arrays[0].reshape(()), shape)
            case "slice":
                items = arrays[0][tuple(map(slice, *map(attribute, ("start_indices", "limit_indices", "strides"))))]
            case "compare":
                items = _each(lambda a, b: compare(attribute("direction"), a, b), arrays)
            case _ if name in ELEMENTWISE and (dtype.kind == "i" or name in ("and", "or", "select")):
                items = _each(ELEMENTWISE[name], arrays)
            case _:
                return None
    except (jax.errors.InconclusiveDimensionOperation, ZeroDivisionError, TypeError):
        return None
    result = Known.of(items, dtype)
    return None if result.overflows else result


def _each(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    broadcast = np.broadcast_arrays(*arrays)
    results = np.empty(broadcast[0].shape, object)
    for at in np.ndindex(results.shape):
        item = function(*(array[at] for array in broadcast))
        results[at] = item.item() if isinstance(item, np.generic) else item
    return results
