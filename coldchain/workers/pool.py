"""The workers that serve one model at a time."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import ParamSpec, Self, TypeVar

from coldchain.core.errors import ColdchainError
from coldchain.workers import system
from coldchain.workers.worker import Worker, new_parent

P = ParamSpec("P")
T = TypeVar("T")

FRAMEWORKS = ("jax", "tensorflow", "keras")

deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
"""When the current attempt times out, on the monotonic clock."""


def beside(work: Callable[[], T]) -> Future[T]:
    """In a thread that nobody has to wait for, with this one's deadline and listener."""
    threads = ThreadPoolExecutor(1)
    future = threads.submit(copy_context().run, work)
    threads.shutdown(wait=False)
    return future


class WorkerPool:
    """One worker per framework, which takes calls in turn, and light workers as they are needed."""

    def __init__(self) -> None:
        self.keep_warm = False  # whether frameworks stay imported for the next model of a batch
        self._idle: dict[str, list[Worker]] = defaultdict(list)
        self._busy: set[Worker] = set()
        self._turns = {kind: threading.Lock() for kind in FRAMEWORKS}
        self._lock = threading.Lock()
        self._parent = new_parent()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm(self, *kinds: str) -> None:
        """Start importing now, while something else is happening."""
        with self._lock:
            for kind in kinds:
                in_use = kind in self._turns and self._turns[kind].locked()
                if not (self._idle[kind] or in_use or self._closed):
                    self._idle[kind].append(Worker(self._parent, kind))

    def call(self, kind: str, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
        with self.borrow(kind) as worker:
            return worker.call(
                partial(function, **options) if options else function,
                arguments,
                deadline.get(),
                worker.default_memory_cap(),
            )

    @contextmanager
    def borrow(self, kind: str, use_up: bool = False) -> Iterator[Worker]:
        turn: AbstractContextManager[object] = self._turns.get(kind, nullcontext())
        with turn:
            with self._lock:
                if self._closed:
                    raise ColdchainError("The run was stopped.")
                idle = self._idle[kind] = [worker for worker in self._idle[kind] if worker.alive]
                worker = idle.pop() if idle else Worker(self._parent, kind)
                self._busy.add(worker)
            try:
                yield worker
            finally:
                if use_up:
                    worker.kill()
                with self._lock:
                    self._busy.discard(worker)
                    self._idle[kind].append(worker)

    def available_memory(self) -> int:
        """For these workers, so with what they hold already."""
        with self._lock:
            workers = self._all()
        return system.available_memory(held=sum(worker.memory() for worker in workers))

    def rest(self, kind: str, in_a_batch_too: bool = False) -> None:
        """This model is done with these workers: give their memory back."""
        with self._lock:
            resting = [] if self.keep_warm and not in_a_batch_too else self._idle.pop(kind, [])
        for worker in resting:
            worker.kill()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            workers = self._all()
        for worker in workers:
            worker.kill()
        self._parent.close()

    def _all(self) -> list[Worker]:
        return [*self._busy, *(worker for idle in self._idle.values() for worker in idle)]
