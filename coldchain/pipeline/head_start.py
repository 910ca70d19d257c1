"""Trace a local source while Prefect is still being imported, which leaves the other core idle for a second."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

from coldchain.config.schema import Config
from coldchain.core.records import Snapshot, Traced
from coldchain.sources.frontends import frontend_for
from coldchain.workers.pool import WorkerPool, deadline

CONVERT_TIMEOUT = 1800


class HeadStart:
    """It is the first attempt of the convert stage, begun early, so its failure is that attempt's."""

    def __init__(self, pool: WorkerPool, config: Config) -> None:
        self._config = config
        self._future: Future[tuple[Snapshot, Traced]] | None = None
        if "convert" not in config.stages and os.path.exists(config.source.url or "."):  # noqa: PTH110  (Path raises on a long URL)
            threads = ThreadPoolExecutor(1)
            self._future = threads.submit(self._trace, pool)
            threads.shutdown(wait=False)

    def take(self, config: Config, snapshot: Snapshot) -> Traced | None:
        """Once, and only if the config and the source are still what they were."""
        future, self._future = self._future, None
        if future is None or config != self._config:
            return None
        seen, traced = future.result()
        return traced if seen == snapshot else None

    def _trace(self, pool: WorkerPool) -> tuple[Snapshot, Traced]:
        deadline.set(time.monotonic() + CONVERT_TIMEOUT)
        return pool.call(frontend_for(self._config.source).worker, fetch_and_trace, self._config)


def fetch_and_trace(config: Config) -> tuple[Snapshot, Traced]:
    from coldchain.sources import fetching

    source = config.source
    snapshot = fetching.fetch(source.url, fetching.fingerprint(source.url, source.step), source.step)
    return snapshot, frontend_for(source).trace(config, snapshot)
