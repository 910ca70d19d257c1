"""Read .npy records, alone or in an .npz archive, without loading more than is asked for and without pickle."""

import math
import zipfile
import zlib
from typing import IO

import numpy as np

from coldchain.store.arrays import Array, dtype_named

READ_ERRORS = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)
PIECE_BYTES = 8 << 20


class ArrayReader:
    """An array in an open stream. A slice reads those rows only."""

    def __init__(self, stream: IO[bytes]) -> None:
        major, _ = np.lib.format.read_magic(stream)
        header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        self.shape, self._by_columns, dtype = header(stream)
        # NumPy saves bfloat16 as two bytes without a type.
        self.dtype = dtype_named("bfloat16") if dtype == np.dtype("V2") else dtype
        self._stream, self._start = stream, stream.tell()
        self._whole: Array | None = None

    def read(self) -> Array:
        if self._by_columns:
            return self._take(0, self.shape[::-1]).T
        return self._take(0, self.shape)

    def __getitem__(self, rows: slice) -> Array:
        if self._by_columns:  # a row's values are spread over the whole record
            self._whole = self.read() if self._whole is None else self._whole
            return self._whole[rows]
        return self._take(rows.start * math.prod(self.shape[1:]), (rows.stop - rows.start, *self.shape[1:]))

    def _take(self, first: int, shape: tuple[int, ...]) -> Array:
        self._stream.seek(self._start + first * self.dtype.itemsize)
        data = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        for begin in range(0, data.size, PIECE_BYTES):
            piece = data[begin : begin + PIECE_BYTES]
            found = self._stream.read(piece.size)
            if len(found) < piece.size:
                raise EOFError("it ends too early")
            piece[:] = np.frombuffer(found, np.uint8)
        return data.view(self.dtype).reshape(shape).astype(self.dtype.newbyteorder("="), copy=False)


def members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Each array's name, and the member that holds it."""
    return {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}
