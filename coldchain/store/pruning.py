"""Give back the store's disk space, safely beside running jobs."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from coldchain.store.home import IN_USE, home, housekeeping_lock


@dataclass(frozen=True)
class Usage:
    files: int
    size: int


def usage() -> dict[str, Usage]:
    with housekeeping_lock():
        sizes = {part: [file.stat().st_size for file in home("store", part).iterdir()] for part in ("results", "blobs")}
    return {part: Usage(len(found), sum(found)) for part, found in sizes.items()}


def prune(unused_seconds: float, keep_bytes: int | None = None) -> Usage:
    """Remove what has not been used for so long, then the least recently used until the rest fits.

    A job touches what it uses, so all that is newer than the oldest running job stays.
    """
    with housekeeping_lock():
        protected_from = min(_sweep_scratch(), default=time.time() + 1)
        files = [(file.stat(), file) for part in ("results", "blobs") for file in home("store", part).iterdir()]
        total = sum(status.st_size for status, _ in files)
        removed = []
        for status, file in sorted(files, key=lambda pair: pair[0].st_mtime):
            over_size = keep_bytes is not None and total > keep_bytes
            if status.st_mtime < protected_from and (over_size or status.st_mtime < time.time() - unused_seconds):
                file.unlink(missing_ok=True)
                total -= status.st_size
                removed.append(status.st_size)
    return Usage(len(removed), sum(removed))


def sweep_scratch() -> None:
    """Remove the scratch folders of processes that were killed."""
    with housekeeping_lock():
        _sweep_scratch()


def _sweep_scratch() -> list[float]:
    """Returns when each folder that is still in use was made."""
    in_use = []
    for folder in home("scratch").iterdir():
        try:
            made = folder.stat().st_mtime
            _remove_unless_held(folder)
        except Timeout:
            in_use.append(made)
        except FileNotFoundError:
            pass  # its owner has just removed it
    return in_use


def _remove_unless_held(folder: Path) -> None:
    with FileLock(folder / IN_USE, blocking=False):
        shutil.rmtree(folder, ignore_errors=True)
