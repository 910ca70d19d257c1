"""What `equinox.tree_serialise_leaves` writes: one .npy record for each leaf, in order and without names."""

import math
from pathlib import Path
from typing import BinaryIO

from coldchain.sources import npy
from coldchain.sources.checkpoints.tensors import Tensor, damaged, pickle_refused
from coldchain.store.arrays import Array


class Leaves(list[Tensor]):
    """Only the module that was saved can tell which is which."""


def read(file: Path) -> Leaves:
    leaves, size = Leaves(), file.stat().st_size
    with file.open("rb") as stream:
        if stream.peek(1).startswith(b"{"):  # Equinox's manual puts a line of hyperparameters first
            stream.readline()
        try:
            while stream.tell() < size:
                leaves.append(_leaf(file, stream, str(len(leaves))))
        except npy.READ_ERRORS as error:
            raise damaged(file, error) from error
        if stream.tell() > size:
            raise damaged(file, "it ends too early")
    return leaves


def _leaf(file: Path, stream: BinaryIO, name: str) -> Tensor:
    start, header = stream.tell(), npy.ArrayReader(stream)
    if header.dtype.hasobject:
        raise pickle_refused(f"Leaf {name} of {file.name}")
    stream.seek(stream.tell() + math.prod(header.shape) * header.dtype.itemsize)

    def read() -> Array:
        with file.open("rb") as again:
            again.seek(start)
            return npy.ArrayReader(again).read()

    return Tensor(name, header.dtype.name, header.shape, read)
