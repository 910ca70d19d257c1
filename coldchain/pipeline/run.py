"""One model's way through the stages: its config, its workers and what has happened so far."""

import os
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, Protocol, Self, TypeVar

from coldchain.config.schema import STAGES, Config, Stage
from coldchain.pipeline import staffing
from coldchain.pipeline.copies import CopiesAhead
from coldchain.pipeline.head_start import HeadStart
from coldchain.pipeline.outcome import StageRun
from coldchain.sources.frontends import frontend_for
from coldchain.store import pruning
from coldchain.store.home import scratch
from coldchain.workers.admission import Admission, needed_for
from coldchain.workers.pool import WorkerPool, beside

T = TypeVar("T")
K = TypeVar("K")

RerunFrom = Literal["nothing", Stage]
"""A word for "no stage" makes this a plain drop-down list in the Prefect UI."""


class Watcher(Protocol):
    """Whoever shows progress. `step` reads like "digits: quantize web"."""

    def working(self, step: str, words: str) -> None: ...
    def retrying(self, step: str, reason: str) -> None: ...
    def ended(self, step: str, result: StageRun | None) -> None: ...


@dataclass(frozen=True)
class SharedWorkers:
    """Workers that outlive one model, lent by a batch or started early by the command line."""

    pool: WorkerPool
    admission: Admission | None = None
    head_start: HeadStart | None = None


watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
shared_workers: ContextVar[SharedWorkers | None] = ContextVar("shared_workers", default=None)


def started_early(pool: WorkerPool, config: Config, alone: bool = True) -> SharedWorkers:
    """For a caller that has yet to import Prefect."""
    staffing.start(pool, config)
    beside(lambda: pool.call("plain", staffing.import_ahead, config))
    return SharedWorkers(pool, head_start=HeadStart(pool, config) if alone else None)


class Run:
    def __init__(
        self,
        config: Config,
        rerun_from: RerunFrom = "nothing",
        rerun_targets: Collection[str] = (),
        publishes: bool = False,
    ) -> None:
        self.config = config
        self.frontend = frontend_for(config.source)
        self.began = datetime.now(UTC)
        self.stages: list[StageRun] = []
        self.computed: set[str] = set()  # keys of results that are fresh, so a rerun need not redo them twice
        self._redone_stages = STAGES[STAGES.index(rerun_from) :] if rerun_from != "nothing" else ()
        self._redone_parts = {part for name in rerun_targets for part in (name, config.targets[name].format)}
        self._shared = shared_workers.get()
        self.pool = self._shared.pool if self._shared else WorkerPool()
        self._width = os.cpu_count() or 1
        self._exits = ExitStack()
        # A batch has no idle core, and would have many models' files to keep open.
        in_batch = self._shared and self._shared.admission
        self.copies = self._exits.enter_context(closing(CopiesAhead(config, publishes and not in_batch)))

    def __enter__(self) -> Self:
        pruning.sweep_scratch()
        self._exits.enter_context(scratch())  # while it stands, pruning spares all that this run touches
        if not self._shared:
            self._exits.enter_context(self.pool)
        if not (self._shared and self._shared.head_start):  # which has started them, and may be done with some
            staffing.start(self.pool, self.config)
        return self

    def __exit__(self, *_: object) -> None:
        if any(ended.stage == "optimize" for ended in self.stages):
            staffing.note_built(self.config)
        self._exits.close()

    def in_source_worker(self, function: Callable[..., T], *arguments: object) -> T:
        """`function` gets the config, then these arguments."""
        head_start = self._shared and self._shared.head_start
        begun = head_start.take(function, self.config, *arguments) if head_start else None
        return begun or self.pool.call(self.frontend.worker, function, self.config, *arguments)

    def redoes(self, stage: Stage, part: str | None = None) -> bool:
        return stage in self._redone_stages and (part is None or not self._redone_parts or part in self._redone_parts)

    def make_room(self, source_bytes: int) -> None:
        """Wait until a batch has memory for this model, and settle how many of its targets run at once."""
        needed = needed_for(source_bytes)
        if self._shared and self._shared.admission:
            self._exits.enter_context(self._shared.admission.admitted(needed))
        timed = any(target.max_latency for target in self.config.targets.values())
        self._width = 1 if timed else max(1, min(self._width, self.pool.available_memory() // needed))

    def for_each(self, keys: Iterable[K], work: Callable[[K], T]) -> dict[K, T]:
        """In parallel. After one fails the others still finish, so that their work is in the cache."""
        threads = ThreadPoolExecutor(self._width)
        try:
            futures = {key: threads.submit(copy_context().run, work, key) for key in keys}
            threads.shutdown()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait
        return {key: future.result() for key, future in futures.items()}
