"""Change which release of a model is live."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from prefect import flow, get_client, get_run_logger
from prefect.artifacts import create_table_artifact
from prefect.client.schemas.objects import WorkerStatus

from coldchain.config import loading
from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.flows import ui
from coldchain.releases import operating

PATIENCE = timedelta(minutes=5)
UNSERVED = "Nothing was serving this run when it was due, so it was not carried out. Ask again if it is still needed."


# Neither flow retries, as a second rollback would go further back. The library does, to the release that it chose.
@flow(name="rollback", flow_run_name=ui.run_name, persist_result=False)
def rollback(config: str, release: str = "", overrides: Sequence[str] = ()) -> operating.Moved:
    """Go back to an earlier release, and hold it: later runs upload but do not go live.

    Args:
        config: The model's YAML file.
        release: The id to go back to. Leave empty for the release that was live before.
        overrides: Changes to the config for this run alone, each as KEY.PATH=VALUE.
    """
    return _reported(operating.rollback(_load(config, overrides), release, _requested()))


@flow(name="promote", flow_run_name=ui.run_name, persist_result=False)
def promote(config: str, release: str = "", overrides: Sequence[str] = ()) -> operating.Moved:
    """Make a release live, and end the hold.

    Args:
        config: The model's YAML file.
        release: The id to make live. Leave empty for the newest release.
        overrides: Changes to the config for this run alone, each as KEY.PATH=VALUE.
    """
    return _reported(operating.promote(_load(config, overrides), release, _requested()))


def _load(config: str, overrides: Sequence[str]) -> Config:
    try:
        return loading.load(config, overrides)
    except ConfigError as error:
        raise ConfigError(ui.in_the_forms_words(str(error))) from None


def _requested() -> datetime | None:
    """When this run was asked for. What was wanted then may do harm later, so one that nothing served is refused."""
    if (run := ui.current_run()) is None or run.expected_start_time is None:
        return None
    late = datetime.now(UTC) - run.expected_start_time > PATIENCE
    if late or (run.work_pool_name and not _had_a_worker(run.work_pool_name, run.expected_start_time)):
        raise ColdchainError(UNSERVED)
    return run.created


def _had_a_worker(pool: str, due: datetime) -> bool:
    with get_client(sync_client=True) as client:
        workers = client.read_workers_for_work_pool(pool)
    online = [worker for worker in workers if worker.status == WorkerStatus.ONLINE]
    return not online or any(worker.created and worker.created <= due for worker in online)  # a push pool has none


def _reported(moved: operating.Moved) -> operating.Moved:
    get_run_logger().info(moved.summary)
    create_table_artifact([moved.model_dump()], description="Results")
    return moved
