"""Copy the tensors that a model needs into the store, once per version of the checkpoint."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import jax
import numpy as np

from coldchain.core import progress, versions
from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Blob, Record, Snapshot
from coldchain.core.units import size_text
from coldchain.graph.ops import LARGE_BYTES
from coldchain.sources import fetching
from coldchain.sources.checkpoints.tensors import Tensor
from coldchain.store import blobs
from coldchain.store.arrays import Array, dtype_named, map_tensor, put_tensor
from coldchain.store.cache import remember
from coldchain.store.home import scratch

THREADS = 2  # each holds one tensor in memory


class Weight(Record):
    blob: Blob
    dtype: str
    shape: tuple[int, ...]
    offset: int | None = None  # small weights share one blob

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize

    def read(self) -> Array:
        """A large one is mapped. A small one is copied, as each mapping holds a file open."""
        if self.offset is None:
            return map_tensor(self.blob.digest, self.dtype, self.shape)
        data = np.fromfile(blobs.path(self.blob.digest), np.uint8, self.nbytes, offset=self.offset)
        return data.view(dtype_named(self.dtype)).reshape(self.shape)


class Weights(Record):
    items: list[Weight]


def abstract(tensor: Tensor) -> Any:
    """As JAX sees it: 64-bit types narrow to 32 bits unless the model enables them. No runtime has 8-bit floats."""
    dtype = "float32" if tensor.dtype.startswith("float8") else tensor.dtype
    return jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(np.dtype(dtype)))


def store(tensors: list[Tensor], snapshot: Snapshot) -> dict[Tensor, Weight]:
    if not tensors:
        return {}
    dtypes = [abstract(tensor).dtype.name for tensor in tensors]

    def copy_all() -> Weights:
        progress.say(f"reading {size_text(sum(tensor.nbytes for tensor in tensors))} of weights")
        with scratch() as folder, ThreadPoolExecutor(THREADS) as threads:
            jobs = [partial(_copy, tensor, dtype, folder) for tensor, dtype in zip(tensors, dtypes, strict=True)]
            large = {at: threads.submit(job) for at, job in enumerate(jobs) if tensors[at].nbytes >= LARGE_BYTES}
            copies = [large[at].result() if at in large else job() for at, job in enumerate(jobs)]
        small = [copy for copy in copies if not isinstance(copy, Blob)]
        shared = blobs.put_chunks(array.tobytes() for array in small)
        offsets = accumulate((array.nbytes for array in small), initial=0)
        items = [
            Weight(blob=copy, dtype=dtype, shape=tensor.shape)
            if isinstance(copy, Blob)
            else Weight(blob=shared, dtype=dtype, shape=tensor.shape, offset=next(offsets))
            for copy, dtype, tensor in zip(copies, dtypes, tensors, strict=True)
        ]
        fetching.require_unchanged(snapshot)  # or other bytes would be remembered under this fingerprint
        return Weights(items=items)

    key = versions.fingerprint(), snapshot.fingerprint, [(tensor.name, tensor.shape) for tensor in tensors], dtypes
    return dict(zip(tensors, remember(key, Weights, copy_all).items, strict=True))


def _copy(tensor: Tensor, dtype: str, folder: Path) -> Blob | Array:
    if tensor.pieces and tensor.dtype == dtype and tensor.nbytes >= LARGE_BYTES:
        return blobs.put_chunks(tensor.pieces(), folder)
    saved = tensor.read()
    array = saved.astype(dtype, copy=False)
    if array is not saved and array.dtype.kind in "iu" and not np.array_equal(array, saved):
        raise UnsupportedError(f"The values of {tensor.name} do not fit in {dtype}. Save them in 32 bits.")
    return put_tensor(array, folder) if array.nbytes >= LARGE_BYTES else np.array(array)
