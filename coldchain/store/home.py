"""Where local state lives."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

IN_USE = "in-use.lock"


def home(*parts: str) -> Path:
    """A folder under COLDCHAIN_HOME, made if it is missing."""
    root = Path(os.environ.get("COLDCHAIN_HOME") or "~/.cache/coldchain").expanduser().absolute()
    folder = root.joinpath(*parts)
    if not folder.is_dir():  # even a needless mkdir waits for every other writer in its parent
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def housekeeping_lock() -> FileLock:
    """Held briefly to claim or remove something. The kernel frees it when its holder dies."""
    return FileLock(home() / "housekeeping.lock", poll_interval=0.001)


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder on the store's disk. If its process is killed, the next run removes it."""
    with housekeeping_lock():
        folder = Path(tempfile.mkdtemp(dir=home("scratch")))
        in_use = FileLock(folder / IN_USE, thread_local=False)
        in_use.acquire()
    try:
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        in_use.release()
