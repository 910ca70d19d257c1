"""The source model's answers, and what rounding alone does to them."""

import numpy as np

from coldchain.core.differences import relative_error
from coldchain.core.records import Blob, Reference
from coldchain.store.arrays import Array, Arrays, put_arrays

NUDGE = 2.0**-20  # about what a few layers' sums lose in float32


class Answers:
    def __init__(self) -> None:
        self._outputs: list[Blob] = []
        self._widened: list[Blob | None] = []
        self._own_error = 0.0

    def add(self, outputs: Arrays, in_float32: Arrays) -> None:
        """`in_float32` is empty unless the source computes in 16 bits."""
        self._outputs.append(put_arrays(outputs))
        self._widened.append(put_arrays(in_float32) if in_float32 else None)
        errors = (relative_error(outputs[name], exact) for name, exact in in_float32.items() if exact.dtype.kind == "f")
        self._own_error = max([self._own_error, *filter(np.isfinite, errors)])

    def reference(self) -> Reference:
        return Reference(outputs=self._outputs, widened=self._widened, own_error=self._own_error)


def nudged(array: Array, seed: int) -> Array:
    """With its last bits changed, the other way for `-seed`.

    Equal numbers stay equal. Whole and other short numbers stay exact, as they may be ids, masks or thresholds.
    """
    if not seed or array.dtype != np.float32:
        return array
    bits = np.ascontiguousarray(array).view(np.uint32)
    hashed = (bits * np.uint32(pow(2654435761, abs(seed), 2**32))).view(np.int32)
    with np.errstate(invalid="ignore", over="ignore"):
        moved = array + array * (hashed.astype(np.float32) * np.float32(np.sign(seed) * NUDGE / 2**31))
        is_exact = (bits % 4096 == 0) | (array == np.rint(array)) | ~np.isfinite(moved)
    return np.where(is_exact, array, moved).reshape(array.shape)
