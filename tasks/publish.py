import time
from contextlib import suppress

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError, TransientError
from coldchain.core.records import Candidate, Published
from coldchain.pipeline import summary
from coldchain.releases import accuracy, publishing, switching
from coldchain.releases.destinations import POLICY
from coldchain.releases.warehouse.imports import models_of
from coldchain.tasks.stage import Step, stage
from coldchain.workers.pool import WorkerPool, deadline

MENDING_SECONDS = 120


@stage("publish", **POLICY.model_dump(), listed=False)
def compare_with_live(step: Step, candidate: Candidate) -> Candidate:
    """Run the live release on today's labelled examples, and stop a target that is clearly less accurate."""
    compared = accuracy.compared_with_live(step.pool, step.config, candidate)
    step.failed_gates = summary.failures(compared.targets.values())
    return compared


@stage("publish", **POLICY.model_dump())
def publish(step: Step, candidate: Candidate) -> Published | None:
    """Upload the release and make it live. The destination is the cache: what it holds is not sent again."""
    try:
        published = step.pool.call("plain", publishing.publish, step.config, candidate, step.run.copies.finish())
    except BaseException as error:
        if models_of(step.config) and (isinstance(error, TransientError) or not isinstance(error, Exception)):
            _mend(step.config)
        raise
    step.was_cached = published is not None and published.status == "unchanged" and not step.redone
    return published


def _mend(config: Config) -> None:
    """Ctrl-C, a cancel or a timeout kills the worker, but not the BigQuery job that it started."""
    outside = deadline.set(time.monotonic() + MENDING_SECONDS)
    with suppress(ColdchainError), WorkerPool() as pool:
        pool.call("plain", switching.mend, config)
    deadline.reset(outside)  # or the next model of this thread would find its time used up
