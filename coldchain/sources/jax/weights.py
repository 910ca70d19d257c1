"""Copy the tensors that a model needs into the store, once per version of the checkpoint."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from coldchain import progress, versions
from coldchain.errors import UnsupportedError
from coldchain.records import Blob, Record
from coldchain.results import Snapshot
from coldchain.sources import fetching
from coldchain.sources.checkpoints.tensors import Tensor
from coldchain.store.arrays import Array, map_tensor, put_tensor
from coldchain.store.cache import remember
from coldchain.units import size_text

THREADS = 2  # each holds one tensor in memory


class Weight(Record):
    blob: Blob
    dtype: str
    shape: tuple[int, ...]

    def mapped(self) -> Array:
        return map_tensor(self.blob.digest, self.dtype, self.shape)


class Weights(Record):
    items: list[Weight]


def abstract(tensor: Tensor) -> Any:
    """As JAX sees it: 64-bit types narrow to 32 bits unless the model enables them."""
    return jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(np.dtype(tensor.dtype)))


def store(tensors: list[Tensor], snapshot: Snapshot) -> dict[Tensor, Weight]:
    if not tensors:
        return {}
    dtypes = [abstract(tensor).dtype.name for tensor in tensors]

    def copy_all() -> Weights:
        progress.say(f"reading {size_text(sum(tensor.nbytes for tensor in tensors))} of weights")
        with ThreadPoolExecutor(THREADS) as threads:
            copied = Weights(items=list(threads.map(_copy, tensors, dtypes)))
        fetching.require_unchanged(snapshot)  # or other bytes would be remembered under this fingerprint
        return copied

    key = versions.fingerprint(), snapshot.fingerprint, [(tensor.name, tensor.shape) for tensor in tensors], dtypes
    return dict(zip(tensors, remember(key, Weights, copy_all).items, strict=True))


def _copy(tensor: Tensor, dtype: str) -> Weight:
    saved = tensor.read()
    array = saved.astype(dtype, copy=False)
    if array is not saved and array.dtype.kind in "iu" and not np.array_equal(array, saved):
        raise UnsupportedError(f"The values of {tensor.name} do not fit in {dtype}. Save them in 32 bits.")
    return Weight(blob=put_tensor(array), dtype=dtype, shape=tensor.shape)
