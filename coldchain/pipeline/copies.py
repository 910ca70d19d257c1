"""Copy a target to the disk of a local destination while it is validated, since a synced copy waits for that disk.

The copies have no names: nobody sees them unless publishing links them in, and they vanish with this process.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.core.records import Blob, Files
from coldchain.store import blobs
from coldchain.workers import system

SMALLEST = 1 << 20
MOST_FILES = 200  # each stays open
THREADS = 2  # one hashes while the other waits for the disk


class CopiesAhead:
    def __init__(self, config: Config, publishes: bool) -> None:
        is_timed = any(target.max_latency for target in config.targets.values())
        to = config.publish.to if config.publish and publishes and not is_timed else None
        self._folder = Path(to, config.name) if to and "://" not in to else None
        self._threads = ThreadPoolExecutor(THREADS)
        self._whole: dict[str, IO[bytes]] = {}
        self._closed = False

    def start(self, files: Files) -> None:
        for blob in files.values():
            if self._folder and blob.size > SMALLEST:
                self._threads.submit(self._copy, blob, self._folder)

    def finish(self) -> dict[str, Path]:
        """By digest, where other processes reach the copies."""
        self._threads.shutdown()
        return {digest: system.path_of(file) for digest, file in self._whole.items()}

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        while self._whole:
            self._whole.popitem()[1].close()

    def _copy(self, blob: Blob, folder: Path) -> None:
        """If anything is in the way, publishing copies the file itself, or says why it cannot."""
        present = filter(os.path.isdir, (folder, *folder.parents))  # a first release's folder inherits from this
        with suppress(OSError, ColdchainError), system.nameless_file(next(present)) as file:
            for chunk in blobs.checked_chunks(blob.digest):
                if self._closed or len(self._whole) >= MOST_FILES:
                    return
                file.write(chunk)
                system.write_behind(file.fileno())
            file.flush()
            os.fsync(file)
            self._whole[blob.digest] = os.fdopen(os.dup(file.fileno()), "wb")
