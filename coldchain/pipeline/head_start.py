"""What workers can do while Prefect is still being imported, which leaves the other core idle for a second."""

import importlib
import os
import time
from concurrent.futures import Future

from coldchain.config.schema import Config
from coldchain.core.records import Snapshot, Traced
from coldchain.sources.frontends import frontend_for
from coldchain.targets.registry import FORMATS
from coldchain.workers.pool import WorkerPool, beside, deadline

CONVERT_TIMEOUT = 1800


class HeadStart:
    """Traces a local source. That is the convert stage's first attempt, begun early, so its failure is too."""

    def __init__(self, pool: WorkerPool, config: Config) -> None:
        self._config = config
        self._future: Future[tuple[Snapshot, Traced]] | None = None
        if "convert" not in config.stages and os.path.exists(config.source.url or "."):  # noqa: PTH110  (Path raises on a long URL)
            self._future = beside(lambda: self._trace(pool))

    def take(self, config: Config, snapshot: Snapshot) -> Traced | None:
        """Once, and only if the config and the source are still what they were."""
        future, self._future = self._future, None
        if future is None or config != self._config:
            return None
        seen, traced = future.result()
        return traced if seen == snapshot else None

    def _trace(self, pool: WorkerPool) -> tuple[Snapshot, Traced]:
        deadline.set(time.monotonic() + CONVERT_TIMEOUT)
        found = pool.call(frontend_for(self._config.source).worker, fetch_and_trace, self._config)
        formats = [(FORMATS[target.format], target) for target in self._config.targets.values()]
        light = (format.runtime_module for format, target in formats if not format.writes_with_tensorflow(target))
        pool.warm(*filter(None, light))
        return found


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
