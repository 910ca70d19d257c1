"""NumPy archives whose keys are paths joined with "/"."""

import zipfile
from pathlib import Path
from typing import Any

from coldchain.sources import npy
from coldchain.sources.checkpoints.tensors import Tensor, Tree, damaged, nest, pickle_refused
from coldchain.store.arrays import Array


def read(file: Path) -> Tree:
    try:
        archive = zipfile.ZipFile(file)  # the tensors keep it open
        named = npy.members(archive).items()
        return nest((name.strip("/").split("/"), _leaf(file, archive, name, member)) for name, member in named)
    except npy.READ_ERRORS as error:
        raise damaged(file, error) from error


def _leaf(file: Path, archive: zipfile.ZipFile, name: str, member: str) -> Any:
    def read() -> Array:
        try:
            with archive.open(member) as stream:
                return npy.ArrayReader(stream).read()
        except npy.READ_ERRORS as error:
            raise damaged(file, error) from error

    with archive.open(member) as stream:
        header = npy.ArrayReader(stream)
    if header.dtype.hasobject:
        raise pickle_refused(f"The entry {name!r} of {file.name}")
    return read().tolist() if header.dtype.kind in "SU" else Tensor(name, header.dtype.name, header.shape, read)
