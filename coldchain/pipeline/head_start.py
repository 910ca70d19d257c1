"""What workers can do while Prefect is still being imported, which leaves the other core idle for a second."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from coldchain.config.schema import Config, Source
from coldchain.core import versions
from coldchain.core.records import Converted, Reference, Snapshot, Traced, digest_of
from coldchain.pipeline.staffing import rest_source_worker
from coldchain.sources.frontends import frontend_for
from coldchain.store import cache
from coldchain.workers.pool import WorkerPool, beside, deadline

T = TypeVar("T")

CONVERT_TIMEOUT, VALIDATE_TIMEOUT = 1800, 7200


class HeadStart:
    """Traces a local source, and converts and runs it if it is new.

    These are the stages' first attempts, begun early, so their failures are too.
    """

    def __init__(self, pool: WorkerPool, config: Config) -> None:
        self._pool, self._config, self._frontend = pool, config, frontend_for(config.source)
        self._begun: dict[str, tuple[tuple[object, ...], Future[Any]]] = {}
        self._starting = beside(self._start)

    def take(self, function: Callable[..., T], *arguments: object) -> T | None:
        """Once, and only if the config, the source and the examples are still what they were."""
        wait([self._starting])
        given, begun = self._begun.pop(function.__qualname__, (None, None))
        return begun.result() if begun and given == arguments else None

    def _start(self) -> None:
        config = self._config
        if "convert" in config.stages or not os.path.exists(config.source.url or "."):  # noqa: PTH110  (Path raises on a long URL)
            return
        deadline.set(time.monotonic() + CONVERT_TIMEOUT)
        snapshot = self._pool.call(self._frontend.worker, fetch, config.source)
        traced = self._begin(self._frontend.trace, config, snapshot).result()
        if "validate" in config.stages or cache.has(stage_key("convert", traced.digest), Converted):
            return
        from coldchain.pipeline import stages  # only now, since it takes a while

        job = config, snapshot, traced
        converting = self._begin(stages.convert, *job)
        self._begun[self._frontend.reference.__qualname__] = job, beside(partial(self._answer, converting, *job))

    def _begin(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        future = beside(lambda: self._pool.call(self._frontend.worker, function, *arguments))
        self._begun[function.__qualname__] = arguments, future
        return future

    def _answer(self, converting: Future[Converted], config: Config, snapshot: Snapshot, traced: Traced) -> Reference:
        converting.result()
        deadline.set(time.monotonic() + VALIDATE_TIMEOUT)
        reference = self._pool.call(self._frontend.worker, self._frontend.reference, config, snapshot, traced)
        rest_source_worker(self._pool, config)
        return reference


def stage_key(stage: str, key: object) -> str:
    return digest_of(stage, versions.fingerprint(), key)


def fetch(source: Source) -> Snapshot:
    from coldchain.sources import fetching

    return fetching.fetch(source.url, fetching.fingerprint(source.url, source.step), source.step)
