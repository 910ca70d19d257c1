"""Immutable files named by their content."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Blob, Files
from coldchain.store.home import home, housekeeping_lock, scratch

CHUNK = 4 << 20

_verified: dict[Path, tuple[int, int, int]] = {}


def path(digest: str) -> Path:
    return home("store", "blobs") / digest


def put_chunks(chunks: Iterable[bytes | memoryview], folder: Path | None = None) -> Blob:
    """Store a stream, hashing it as it is written. A scratch `folder` that serves many blobs saves 2 ms on each."""
    hasher = hashlib.sha256()
    with nullcontext(folder) if folder else scratch() as within:
        with (partial := within / str(threading.get_ident())).open("wb") as file:
            for chunk in chunks:
                hasher.update(chunk)
                file.write(chunk)
        return _adopt(partial, hasher.hexdigest())


def put_bytes(data: bytes | memoryview) -> Blob:
    return put_chunks([data])


def take_folder(folder: Path) -> Files:
    """Move the files of a scratch folder into the store, without copying them."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    with ThreadPoolExecutor(4) as threads:
        digests = zip(files, threads.map(sha256, files), strict=True)
        return {file.relative_to(folder).as_posix(): _adopt(file, digest) for file, digest in digests}


def read(blob: Blob) -> bytes:
    return path(blob.digest).read_bytes()


def checked_chunks(digest: str) -> Iterator[bytes]:
    """A blob's bytes. Raises at the end if they are not the ones that were validated."""
    hasher = hashlib.sha256()
    with suppress(FileNotFoundError), path(digest).open("rb") as stream:
        while chunk := stream.read(CHUNK):
            hasher.update(chunk)
            yield chunk
    if hasher.hexdigest() != digest:
        raise ColdchainError(
            f"The cached file {path(digest)} was damaged or deleted after it was validated, so it was not "
            "published. Run again to rebuild it."
        )


@contextmanager
def checkout(files: Files) -> Iterator[Path]:
    """The files as a temporary folder of links, for reading."""
    with scratch() as folder:
        for name, blob in files.items():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ColdchainError(f"The file name {name!r} would leave its folder. Rename the file.")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path(blob.digest))
        yield folder


def claim(blob: Blob) -> bool:
    """Whether the blob is here and whole. If so, pruning leaves it for as long as this run lasts."""
    file = path(blob.digest)
    try:
        with housekeeping_lock():
            before = file.stat()
            os.utime(file)
            after = file.stat()
        if _verified.get(file) != _identity(before) and sha256(file) != blob.digest:
            file.unlink()
            return False
    except FileNotFoundError:
        return False
    _verified[file] = _identity(after)
    return True


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _adopt(file: Path, digest: str) -> Blob:
    size = file.stat().st_size
    os.utime(file)
    with housekeeping_lock():
        file.replace(path(digest))
    return Blob(digest=digest, size=size)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_ctime_ns
