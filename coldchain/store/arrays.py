"""NumPy arrays in the store: weights as raw bytes that map into memory, examples as small archives."""

import importlib
import io
import mmap
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coldchain.core.records import Blob
from coldchain.store import blobs

Array = NDArray[Any]
Arrays = dict[str, Array]


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works it out anew each time, which shows in a graph of many constants."""
    return dtype.name


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """Once this has been asked for bfloat16 or the like, NumPy knows the name too."""
    if name.startswith(("bfloat", "float8", "float6_", "float4", "int4", "uint4", "int2", "uint2")):
        importlib.import_module("ml_dtypes")  # takes longer to import than all else that a light worker needs
    return np.dtype(name)


def in_rows(part: Array) -> Array:
    """`ascontiguousarray` for a strip of a transposed weight. Gathering it as it lies first is 2 to 3 times faster."""
    return part if part.flags.c_contiguous else np.ascontiguousarray(part.copy("K"))


def put_tensor(array: Array, folder: Path | None = None) -> Blob:
    return blobs.put_chunks([np.ascontiguousarray(array).reshape(-1).view(np.uint8).data], folder)


def map_tensor(digest: str, dtype: str, shape: Sequence[int]) -> Array:
    """A read-only, page-aligned view. Its memory is given back when the last reference goes."""
    if 0 in shape:
        return np.empty(shape, dtype_named(dtype))
    with blobs.path(digest).open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype_named(dtype)).reshape(shape)


def pack(arrays: Mapping[str, Array]) -> bytes:
    """Named arrays as consecutive .npy records, names first. Equal arrays give equal bytes."""
    stream = io.BytesIO()
    for array in (np.array(list(arrays), str), *arrays.values()):
        if array.dtype == object:  # byte strings of any length, which may end in NUL
            array = np.array([item + b"." for item in array.flat], bytes).reshape(array.shape)
        np.save(stream, np.asarray(array, order="C"), allow_pickle=False)
    return stream.getvalue()


def unpack(data: bytes) -> Arrays:
    stream = io.BytesIO(data)
    arrays = {str(name): np.load(stream) for name in np.load(stream)}
    for name, array in arrays.items():
        if array.dtype.kind == "S":
            arrays[name] = np.array([bytes(item)[:-1] for item in array.flat], object).reshape(array.shape)
    return arrays


def put_arrays(arrays: Mapping[str, Array]) -> Blob:
    """Strings are object arrays of `bytes`, as TensorFlow has them."""
    return blobs.put_bytes(pack(arrays))


def read_arrays(blob: Blob) -> Arrays:
    return unpack(blobs.read(blob))
