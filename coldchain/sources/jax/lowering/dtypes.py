"""How JAX's types are held in a graph that computes in float32, int32, int64 and bool.

Small integers keep their value in an int32, and uint32 keeps its bits. float64 is narrowed, as JAX
itself does by default. A complex number or a random key is a tuple of real parts, each of the array's shape.
"""

from enum import Enum
from functools import cache
from typing import Any

import jax
import numpy as np

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering import compat

Lowered = Any
"""A `Value`, or a tuple of them."""

NARROW_FLOATS = ("float16", "bfloat16")
HELD_AS = {
    **dict.fromkeys((*NARROW_FLOATS, "float32", "float64"), "float32"),
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16", "uint32"), "int32"),
    "int64": "int64",
    "bool": "bool",
}


class Refusal(Exception):
    """A rule cannot lower this use of its primitive. The message says why; the interpreter adds where."""


class Kind(Enum):
    FLOAT = "floats"
    INTEGER = "integers"
    BOOL = "booleans"
    COMPLEX = "complex numbers"
    KEY = "random keys"


@cache
def kind_of(dtype: Any) -> Kind:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return Kind.KEY
    if jax.dtypes.issubdtype(dtype, np.complexfloating):
        return Kind.COMPLEX
    return {"float32": Kind.FLOAT, "int32": Kind.INTEGER, "int64": Kind.INTEGER, "bool": Kind.BOOL}[held_as(dtype)]


@cache
def held_as(dtype: Any) -> str:
    if dtype == jax.dtypes.float0:  # the gradient with respect to an integer, which holds nothing
        return "bool"
    if str(dtype) not in HELD_AS:
        raise Refusal(f"no runtime computes in {dtype}; use a 32-bit type")
    return HELD_AS[str(dtype)]


def part_dtypes(dtype: Any) -> list[Any]:
    match kind_of(dtype):
        case Kind.COMPLEX:
            return [np.finfo(dtype).dtype] * 2
        case Kind.KEY:
            return [np.dtype("uint32")] * int(compat.key_implementation(dtype).key_shape[0])
    return [dtype]


def parts(lowered: Lowered) -> tuple[Value, ...]:
    return lowered if isinstance(lowered, tuple) else (lowered,)


def joined(values: list[Value]) -> Lowered:
    return values[0] if len(values) == 1 else tuple(values)


def fixed_shape(aval: compat.Aval) -> tuple[int | None, ...]:
    return tuple(None if jax.export.is_symbolic_dim(size) else int(size) for size in aval.shape)


def placeholders(aval: compat.Aval) -> Lowered:
    return joined([ops.placeholder(held_as(dtype), fixed_shape(aval)) for dtype in part_dtypes(aval.dtype)])


def constant(value: Any, dtype: Any) -> Lowered:
    match kind_of(dtype):
        case Kind.COMPLEX:
            return ops.const(np.real(value), "float32"), ops.const(np.imag(value), "float32")
        case Kind.KEY:
            words = np.moveaxis(np.asarray(jax.random.key_data(value)), -1, 0)
            return tuple(constant(word, words.dtype) for word in words)
    array = np.zeros(np.shape(value), bool) if dtype == jax.dtypes.float0 else np.asarray(value, dtype)
    with np.errstate(over="ignore"):
        return ops.const(array.astype(held_as(dtype), copy=False))
