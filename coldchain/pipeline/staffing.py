"""Which workers a model needs, and when they start and end."""

import importlib
from contextlib import suppress
from pathlib import Path

from coldchain.config.schema import Config
from coldchain.core import versions
from coldchain.core.records import digest_of
from coldchain.sources.frontends import frontend_for
from coldchain.store.home import home
from coldchain.targets.registry import FORMATS
from coldchain.tensorflow.startup import import_tensorflow
from coldchain.workers.pool import WorkerPool, beside


def start(pool: WorkerPool, config: Config) -> None:
    """TensorFlow starts at once for a model that is new here. New weights of a known one do not need it."""
    pool.warm(frontend_for(config.source).worker, "plain")
    if not _built_before(config).exists():
        start_graph_worker(pool, config)


def start_graph_worker(pool: WorkerPool, config: Config) -> None:
    """By itself it imports only what freezing and Grappler need."""
    pool.warm(kind := graph_worker(config))
    if kind == "tensorflow" and (config.source.is_tensorflow or writes_with_tensorflow(config)):
        beside(lambda: pool.call(kind, import_tensorflow))


def import_ahead(config: Config) -> None:
    """In a plain worker."""
    from coldchain.releases import report

    formats = (module for target in config.targets.values() for module in FORMATS[target.format].plain_modules)
    for module in ("sources.fetching", *formats, "releases.publishing"):
        importlib.import_module(f"coldchain.{module}")
    report.page()


def writes_with_tensorflow(config: Config) -> bool:
    return any(FORMATS[target.format].writes_with_tensorflow(target) for target in config.targets.values())


def graph_worker(config: Config) -> str:
    """A source that has TensorFlow imported lends its worker to the stages that need TensorFlow."""
    kind = frontend_for(config.source).worker
    return "tensorflow" if kind == "jax" else kind


def rest_source_worker(pool: WorkerPool, config: Config) -> None:
    """Once it has given its answers, unless it has yet to freeze."""
    if (kind := frontend_for(config.source).worker) != graph_worker(config):
        pool.rest(kind)


def note_built(config: Config) -> None:
    with suppress(OSError):
        _built_before(config).touch()


def _built_before(config: Config) -> Path:
    """Only a hint: if the program has changed after all, freezing starts TensorFlow when it needs it."""
    model = config.model_dump_json(include={"name": True, "inputs": True, "source": {"args", "method"}})
    return home("store", "results") / digest_of("built", model, versions.fingerprint())
