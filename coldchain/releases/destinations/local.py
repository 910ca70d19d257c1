"""A folder on this machine: publishers take turns, and a release appears by one rename."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from coldchain.core.records import digest_of
from coldchain.releases.destinations.base import Destination, Document, Info
from coldchain.releases.manifest import File
from coldchain.workers import system

PARTIAL = ".partial-"
SMALL = 1 << 20  # quick to hash, and written too quickly for a timestamp to show every change


class Folder(Destination):
    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """The lock is on the folder itself, so it leaves no file, and the kernel frees it if its holder dies."""
        Path(self.root).mkdir(parents=True, exist_ok=True)
        with _descriptor(Path(self.root)) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            for abandoned in Path(self.root).glob(f"{PARTIAL}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            yield

    @contextmanager
    def assembling(self, release: str) -> Iterator[str]:
        final = Path(self.root, release)
        if final.exists():
            yield release
            return
        with self._partial() as partial:
            yield partial.relative_to(self.root).as_posix()
            _move(partial, final)

    def replace(self, document: Document, data: bytes) -> None:
        """The lock keeps others out. On a network disk it may not, so the write still looks for a change."""
        self._write(document, data)

    def put(self, path: str, file: File, seen: Info | None) -> None:
        if seen or not self._link(self.copies.pop(file.sha256, None), Path(self.root, path)):
            super().put(path, file, seen)
        if receipt := self.receipt({"name": f"{self.root}/{path}"}, file):
            self.receipts.add(receipt)

    def receipt(self, info: Info, file: File) -> str | None:
        status = Path(info["name"]).stat()
        return digest_of(status.st_ino, status.st_mtime_ns, status.st_ctime_ns, file) if file.size > SMALL else None

    def _link(self, copy: Path | None, final: Path) -> bool:
        with suppress(OSError):
            if copy and not copy.stat().st_nlink:  # an earlier attempt may have used it
                final.parent.mkdir(parents=True, exist_ok=True)
                system.give_name(copy, final)
                _sync(final.parent)
                return True
        return False

    def _append(self, stream: IO[bytes], chunk: bytes) -> None:
        stream.write(chunk)
        system.write_behind(stream.fileno())

    @contextmanager
    def _writing(self, path: str) -> Iterator[IO[bytes]]:
        with self._partial() as partial:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream)
            _move(partial, Path(self.root, path))

    @contextmanager
    def _partial(self) -> Iterator[Path]:
        """A free name on this disk, cleared away afterwards."""
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=self.root) as folder:
            yield Path(folder, "new")


def _move(source: Path, final: Path) -> None:
    """Rename, and outlast a power cut: `latest.json` must not reach the disk before the release does."""
    final.parent.mkdir(parents=True, exist_ok=True)
    source.replace(final)
    _sync(final.parent)


def _sync(folder: Path) -> None:
    with _descriptor(folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
