"""What workers can do while Prefect is still being imported, which leaves the other core idle for a second."""

import importlib
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar, cast

from coldchain.config.schema import Config
from coldchain.core import versions
from coldchain.core.records import Converted, Reference, Snapshot, Traced, digest_of
from coldchain.sources.frontends import frontend_for
from coldchain.store import cache
from coldchain.targets.registry import FORMATS
from coldchain.workers.pool import WorkerPool, beside, deadline

T = TypeVar("T")

CONVERT_TIMEOUT, VALIDATE_TIMEOUT = 1800, 7200


class HeadStart:
    """Traces a local source, and converts and runs it if it is new.

    These are the stages' first attempts, begun early, so their failures are too.
    """

    def __init__(self, pool: WorkerPool, config: Config) -> None:
        self._pool, self._config, self._frontend = pool, config, frontend_for(config.source)
        self._tracing: Future[tuple[Snapshot, Traced]] | None = None
        self._begun: dict[str, tuple[tuple[object, ...], Future[Any]]] = {}
        if "convert" not in config.stages and os.path.exists(config.source.url or "."):  # noqa: PTH110  (Path raises on a long URL)
            self._tracing = beside(self._trace)

    def take(self, function: Callable[..., T], *arguments: object) -> T | None:
        """Once, and only if the config, the source and the examples are still what they were."""
        if function.__name__ == "trace":
            future, self._tracing = self._tracing, None
            seen, traced = future.result() if future and arguments[0] == self._config else (None, None)
            return cast("T", traced) if seen == arguments[1] else None
        given, begun = self._begun.pop(function.__name__, (None, None))
        return begun.result() if begun and given == arguments else None

    def _trace(self) -> tuple[Snapshot, Traced]:
        config, pool = self._config, self._pool
        snapshot, traced = self._call(CONVERT_TIMEOUT, fetch_and_trace, config)
        from coldchain.pipeline import stages  # only now, since it takes a while

        job = config, snapshot, traced
        if "validate" not in config.stages and not cache.has(stage_key("convert", traced.digest), Converted):
            converting = beside(partial(self._call, CONVERT_TIMEOUT, stages.convert, *job))
            answering = beside(partial(self._answer, converting, *job))
            self._begun = {"convert": (job, converting), "reference": (job, answering)}
        formats = [(FORMATS[target.format], target) for target in config.targets.values()]
        light = (format.runtime_module for format, target in formats if not format.writes_with_tensorflow(target))
        pool.warm(*filter(None, light))
        return snapshot, traced

    def _answer(self, converting: Future[Converted], *job: object) -> Reference:
        converting.result()
        reference = self._call(VALIDATE_TIMEOUT, self._frontend.reference, *job)
        if self._frontend.worker == "jax":  # TensorFlow's worker has yet to freeze
            self._pool.rest("jax")
        return reference

    def _call(self, seconds: float, function: Callable[..., T], *arguments: object) -> T:
        deadline.set(time.monotonic() + seconds)
        return self._pool.call(self._frontend.worker, function, *arguments)


def stage_key(stage: str, key: object) -> str:
    return digest_of(stage, versions.fingerprint(), key)


def import_ahead(config: Config) -> None:
    from coldchain.releases import report

    formats = (module for target in config.targets.values() for module in FORMATS[target.format].plain_modules)
    for module in ("sources.fetching", *formats, "releases.publishing"):
        importlib.import_module(f"coldchain.{module}")
    report.page()


def fetch_and_trace(config: Config) -> tuple[Snapshot, Traced]:
    from coldchain.sources import fetching

    source = config.source
    snapshot = fetching.fetch(source.url, fetching.fingerprint(source.url, source.step), source.step)
    return snapshot, frontend_for(source).trace(config, snapshot)
