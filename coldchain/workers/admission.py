"""Let the models of a batch start only while memory lasts."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from coldchain.workers import system

FRAMEWORKS_BYTES = 1_500_000_000
BYTES_PER_SOURCE_BYTE = 5  # the hungriest runtime holds about four copies of the weights


def needed_for(source_bytes: int) -> int:
    return FRAMEWORKS_BYTES + BYTES_PER_SOURCE_BYTE * source_bytes


def models_at_once() -> int:
    return max(1, min(os.cpu_count() or 1, system.available_memory() // needed_for(0)))


class Admission:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self._changed = threading.Condition()

    @contextmanager
    def admitted(self, needed: int) -> Iterator[None]:
        """A model that needs more than there is runs alone."""
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + needed <= self._capacity)
            self._used += needed
        try:
            yield
        finally:
            with self._changed:
                self._used -= needed
                self._changed.notify_all()
