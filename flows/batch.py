"""Release many models. One that fails does not stop the others."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from coldchain.config import loading
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.flows import ui
from coldchain.flows.release import failed, release_file
from coldchain.pipeline.outcome import Outcome
from coldchain.pipeline.run import RerunFrom, SharedWorkers, shared_workers
from coldchain.workers import system
from coldchain.workers.admission import Admission, models_at_once
from coldchain.workers.pool import WorkerPool


class BatchError(ColdchainError):
    def __init__(self, outcomes: list[Outcome]) -> None:
        super().__init__(outcomes)
        self.outcomes = outcomes

    def __str__(self) -> str:
        names = [outcome.name for outcome in self.outcomes if outcome.status == "failed"]
        return f"{len(names)} of {len(self.outcomes)} models failed: {', '.join(names)}."


@flow(name="batch", persist_result=False)
def batch(
    configs: list[str],
    overrides: Sequence[str] = (),
    rerun_from: RerunFrom = "nothing",
    publish: bool = True,
    dask_address: str = "",
) -> list[Outcome]:
    """Release every model, as many at once as cores and memory allow.

    Args:
        configs: YAML files, folders of them, or globs.
        overrides: Changes to every config for this run alone, each as KEY.PATH=VALUE.
        rerun_from: Redo this stage and the later ones, even if they are cached.
        publish: Turn off to convert and validate only.
        dask_address: A Dask scheduler whose workers each take a model at a time. Leave empty to run here.
    """
    files = [str(file) for file in loading.find(configs)]
    # Not subflows: a server on SQLite refuses those while it records tasks, and the client backs off for seconds.
    release_one = partial(release_file, overrides=overrides, targets=(), rerun_from=rerun_from, publish=publish)
    outcomes = _on_dask(dask_address, files, release_one) if dask_address else _here(files, release_one)
    ui.attach_results(outcomes)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise BatchError(outcomes)
    return outcomes


def _here(files: list[str], release_one: Callable[[str], Outcome]) -> list[Outcome]:
    width = min(len(files), models_at_once())
    free, lent = SimpleQueue[SharedWorkers](), shared_workers.get()
    admission = Admission(lent.pool.available_memory() if lent else system.available_memory())

    def with_free_workers(file: str) -> Outcome:
        shared_workers.set(taken := free.get())
        try:
            return release_one(file)
        finally:
            free.put(taken)

    with ExitStack() as exits:
        threads = ThreadPoolExecutor(width)
        exits.callback(threads.shutdown, wait=False, cancel_futures=True)
        for number in range(width):
            pool = lent.pool if lent and not number else exits.enter_context(WorkerPool())
            pool.keep_warm = len(files) > width
            free.put(SharedWorkers(pool, admission))
        futures = [threads.submit(copy_context().run, with_free_workers, file) for file in files]
        return [future.result() for future in futures]


def _on_dask(address: str, files: list[str], release_one: Callable[[str], Outcome]) -> list[Outcome]:
    try:
        from prefect_dask import DaskTaskRunner
    except ImportError:
        raise ConfigError("Running on Dask needs the extra: pip install 'coldchain[dask]'") from None

    @task(cache_policy=NO_CACHE, persist_result=False)
    def model(file: str) -> Outcome:
        return release_one(file)

    with DaskTaskRunner(address=address) as runner:
        futures = [runner.submit(model, {"file": file}) for file in files]
        results = [future.result(raise_on_failure=False) for future in futures]
    return [
        result if isinstance(result, Outcome) else failed(file, (), result)
        for file, result in zip(files, results, strict=True)
    ]
