"""What publishing needs of any fsspec filesystem. Subclasses add what their storage can promise."""

import hashlib
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from fsspec import AbstractFileSystem

from coldchain.core.records import digest_of
from coldchain.releases.manifest import File
from coldchain.store import blobs

SETTLING = 3  # times as long as a write took
LONGEST_SETTLING = 10
Info = dict[str, Any]


class Conflict(Exception):
    """Another publisher changed the file since it was read."""


class Document(NamedTuple):
    """A small file as it was read. Its `version` lets a later write notice a change."""

    path: str
    data: bytes | None
    version: str | None = None


class Destination:
    """Paths are relative to the model's folder. Every write replaces a file at once, or not at all."""

    def __init__(self, filesystem: AbstractFileSystem, root: str, url: str) -> None:
        self.filesystem = filesystem
        self.root = root
        self.url = url  # without credentials
        self.receipts: set[str] = set()  # of the files that this run has written or found whole
        self.remembered: set[str] = set()  # and those of the run before
        self.copies: dict[str, Path] = {}  # by digest; made during validation

    def exclusive(self) -> AbstractContextManager[None]:
        """Keep other publishers out, where the storage has locks."""
        return nullcontext()

    def assembling(self, release: str) -> AbstractContextManager[str]:
        """The folder to write a release's files to."""
        return nullcontext(release)

    def listing(self, folder: str) -> dict[str, Info]:
        self.filesystem.invalidate_cache()
        prefix = f"{self.root}/{folder}/"
        found: dict[str, Info] = self.filesystem.find(prefix, detail=True)
        return {path.lstrip("/").removeprefix(prefix.lstrip("/")): info for path, info in found.items()}

    def read(self, path: str) -> Document:
        self.filesystem.invalidate_cache()
        try:
            return Document(path, self.filesystem.cat_file(f"{self.root}/{path}"))
        except FileNotFoundError:
            return Document(path, None)

    def replace(self, document: Document, data: bytes) -> None:
        """Raises `Conflict` if the document has changed since it was read.

        With no conditional write, two writers may both find it unchanged. So each waits for longer than such a write
        takes, and reads back: the one that was overwritten then starts again.
        """
        started = time.monotonic()
        self._write(document, data)
        if "/" not in document.path:  # within a release, either writer's version will do
            time.sleep(min(SETTLING * (time.monotonic() - started), LONGEST_SETTLING))
            if self.read(document.path).data != data:
                raise Conflict(document.path)

    def put(self, path: str, file: File, seen: Info | None) -> None:
        """Copy a file from the store, over the damaged one that was `seen` there, if any."""
        with self._writing(path) as stream:
            for chunk in blobs.checked_chunks(file.sha256):
                self._append(stream, chunk)

    def holds(self, path: str, info: Info, file: File) -> bool:
        """Whether the published file is whole. It is read only if it has changed since it was last found so."""
        receipt = self.receipt(info, file)
        known = receipt in self.receipts or receipt in self.remembered
        whole = info["size"] == file.size and (known or self._matches(path, info, file))
        if whole and receipt:
            self.receipts.add(receipt)
        return bool(whole)

    def receipt(self, info: Info, file: File) -> str | None:
        """Stands for "a file listed like this has this content". None if a listing would not show a change."""
        marks = [str(info[key]) for key in ("ETag", "etag") if info.get(key)]
        return digest_of(info["name"], marks, file) if marks else None

    def sha256(self, path: str) -> str:
        hasher = hashlib.sha256()
        for chunk in self.chunks(path):
            hasher.update(chunk)
        return hasher.hexdigest()

    def chunks(self, path: str) -> Iterator[bytes]:
        with self.filesystem.open(f"{self.root}/{path}", "rb") as stream:
            while chunk := stream.read(blobs.CHUNK):
                yield chunk

    def _write(self, document: Document, data: bytes) -> None:
        with self._writing(document.path) as stream:
            stream.write(data)
            if self.read(document.path).data != document.data:
                raise Conflict(document.path)

    def _append(self, stream: IO[bytes], chunk: bytes) -> None:
        stream.write(chunk)

    def _matches(self, path: str, info: Info, file: File) -> bool:
        return self.sha256(path) == file.sha256

    @contextmanager
    def _writing(self, path: str) -> Iterator[IO[bytes]]:
        final, partial = f"{self.root}/{path}", f"{self.root}/.partial-{uuid.uuid4().hex}"
        self.filesystem.makedirs(final.rpartition("/")[0], exist_ok=True)
        try:
            with self.filesystem.open(partial, "wb") as stream:
                yield stream
            self.filesystem.mv(partial, final)
        except BaseException:
            with suppress(OSError):
                self.filesystem.rm_file(partial)
            raise
