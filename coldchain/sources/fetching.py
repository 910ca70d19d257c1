"""Bring a source to this machine. Local files are read where they lie; remote ones stream into the store."""

import errno
import threading
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from pathlib import Path

from coldchain.core import errors, progress
from coldchain.core.errors import ColdchainError, TransientError
from coldchain.core.records import Snapshot, digest_of
from coldchain.core.redaction import redact
from coldchain.core.units import size_text
from coldchain.sources.checkpoints import layout
from coldchain.sources.listing import Entry, look_up
from coldchain.store import blobs, cloud_storage
from coldchain.store.filesystems import is_cloud_storage, is_local, open_url
from coldchain.store.home import scratch

PARALLEL_DOWNLOADS = 8
UNVERSIONED = "unversioned-"


def fingerprint(url: str | None, step: int | None = None) -> str:
    """Changes whenever the source does, and costs a listing. It is new each time if the server cannot tell."""
    if url is None:
        return ""
    with explained(url):
        return version_of(layout.files_of(_choose(url, step)[1])) or UNVERSIONED + uuid.uuid4().hex


def fetch(url: str | None, fingerprint: str, step: int | None = None) -> Snapshot:
    """The source as it was when it had this fingerprint. Of a folder of steps, only one step is taken."""
    if url is None:
        return Snapshot()
    with explained(url):
        root, chosen = _choose(url, step)
        listed = layout.files_of(chosen)
        if is_local(chosen.filesystem):
            size = sum(entry.size or 0 for entry in listed.values())
            snapshot = Snapshot(fingerprint=fingerprint, path=chosen.path, size=size)
        else:
            snapshot = download(listed)
            open_url(url)  # forgets the listing
            listed = layout.files_of(look_up(chosen.filesystem, chosen.path))
    if not fingerprint.startswith(UNVERSIONED) and version_of(listed) != fingerprint:
        raise changed(url)
    within = chosen.path.removeprefix(root.path).strip("/")
    return snapshot.model_copy(update={"chosen": redact(within) or None})


@contextmanager
def opened(snapshot: Snapshot) -> Iterator[Path]:
    """The fetched file or folder. What was read from it may be trusted only once this block has ended."""
    if snapshot.path is None:
        with blobs.checkout(snapshot.files) as folder:
            yield next(folder.iterdir())
        return
    require_unchanged(snapshot)
    try:
        yield Path(snapshot.path)
    finally:
        require_unchanged(snapshot)


def require_unchanged(snapshot: Snapshot) -> None:
    if snapshot.path is None:
        return
    try:
        now = version_of(layout.files_of(look_up(*open_url(snapshot.path))))
    except (FileNotFoundError, ColdchainError):
        now = None
    if now != snapshot.fingerprint:
        raise changed(snapshot.path)


def _choose(url: str, step: int | None) -> tuple[Entry, Entry]:
    """What the URL names, and the model at or within it."""
    root = look_up(*open_url(url))
    chosen = layout.choose(root, step)
    # A listing and a look-up may describe one file in different ways.
    return root, chosen if chosen is root or chosen.is_folder else look_up(chosen.filesystem, chosen.path)


def version_of(files: dict[str, Entry]) -> str | None:
    if not all(entry.version for entry in files.values()):
        return None
    return digest_of({name: (entry.path, entry.size, entry.version) for name, entry in files.items()})


def download(files: dict[str, Entry]) -> Snapshot:
    from fsspec.callbacks import Callback

    meter = _Meter(sum(entry.size or 0 for entry in files.values()))

    def get(name: str, entry: Entry) -> None:
        if ".." in Path(name).parts:
            raise ColdchainError(f"The file name {name!r} would leave its folder. Rename the file.")
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        callback = Callback(hooks={"progress": lambda _, value, **__: context.copy().run(meter.update, name, value)})
        entry.filesystem.get_file(entry.path, str(file), callback=callback)
        if entry.size is not None and file.stat().st_size < entry.size:
            raise TransientError(
                f"The download of {name} was truncated at {file.stat().st_size} of {entry.size} bytes."
            )
        if is_cloud_storage(entry.filesystem):
            with file.open("rb") as stream:
                chunks = iter(partial(stream.read, 4 << 20), b"")
                deque(cloud_storage.checked(chunks, entry.filesystem.info(entry.path)), maxlen=0)

    context = copy_context()  # progress is heard in fsspec's threads too
    with scratch() as folder, ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        list(pool.map(get, files, files.values()))
        stored = blobs.take_folder(folder)
    return Snapshot(fingerprint=digest_of(stored), files=stored, size=sum(blob.size for blob in stored.values()))


class _Meter:
    """Says how far the downloads are, at every twentieth of the way."""

    def __init__(self, total: int) -> None:
        self.total, self.done, self.said = total, 0, 0
        self.by_file: dict[str, int] = {}
        self.lock = threading.Lock()

    def update(self, name: str, size: int) -> None:
        with self.lock:
            self.done += size - self.by_file.get(name, 0)
            self.by_file[name] = size
            if self.done - self.said >= max(self.total / 20, 1e6) or self.said < self.done == self.total:
                self.said = self.done
                of_total = f" of {size_text(self.total)}" if self.total else ""
                progress.say(f"downloaded {size_text(self.done)}{of_total}")


def changed(url: str) -> TransientError:
    return TransientError(f"{redact(url)} changed while it was being read. Run again once it is completely written.")


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Say which source failed, and whether another attempt may help."""
    try:
        yield
    except ColdchainError:
        raise
    except Exception as error:
        place, meaning = redact(url), errors.explain(error)
        if isinstance(meaning, TransientError):
            raise TransientError(f"{place} could not be fetched. {meaning}") from error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise ColdchainError(f"{place} does not exist. Correct its path or URL.") from None
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = redact(f"{type(error).__name__}: {error}")
        raise ColdchainError(f"{place} was refused ({reason}). Check the URL and the credentials.") from error
