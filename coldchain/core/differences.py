"""How far one answer is from another."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def relative_error(got: Array, want: Array) -> float:
    """`norm(got - want) / norm(want)`, or absolute where `want` is zero. Infinite if they cannot be compared."""
    if mismatch(got, want):
        return math.inf
    if want.dtype.kind in "OSU":
        return 0.0
    got, want = _widened(got), _widened(want)
    finite = np.isfinite(want)
    distance, scale = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
    return float(distance / (scale or 1))


def mismatch(got: Array, want: Array) -> str | None:
    """What is wrong with `got`, where that is more than a matter of degree."""
    if got.shape != want.shape:
        return f"has shape {list(got.shape)} where the source model's has {list(want.shape)}"
    if "O" in (got.dtype.kind, want.dtype.kind) or want.dtype.kind in "SU":
        return None if np.array_equal(got, want) else "holds other strings than the source model's"
    if np.isfinite(got).all() and np.isfinite(want).all():
        return None
    got, want = _widened(got), _widened(want)
    special = ~(np.isfinite(got) & np.isfinite(want))
    differs = special & (got != want) & ~(np.isnan(got) & np.isnan(want))
    if not differs.any():
        return None
    at = tuple(int(index) for index in np.argwhere(differs)[0])
    return f"is {got[at]:.4g} at {list(at)} where the source model gives {want[at]:.4g}"


def _widened(array: Array) -> Array:
    return np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)
