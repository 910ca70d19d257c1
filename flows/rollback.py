"""Change which release of a model is live."""

from collections.abc import Sequence
from pathlib import Path

from prefect import flow, get_run_logger
from prefect.artifacts import create_table_artifact
from prefect.runtime import flow_run

from coldchain.config import loading
from coldchain.releases import operating


def _run_name() -> str:
    return f"{flow_run.flow_name} {Path(flow_run.parameters['config']).stem}"


# Neither flow retries: a rollback whose answer was lost would go back twice.
@flow(name="rollback", flow_run_name=_run_name, persist_result=False)
def rollback(config: str, release: str = "", overrides: Sequence[str] = ()) -> operating.Moved:
    """Go back to an earlier release, and hold it: later runs upload but do not go live.

    Args:
        config: The model's YAML file.
        release: The id to go back to. Leave empty for the release that was live before.
        overrides: Changes to the config for this run alone, each as KEY.PATH=VALUE.
    """
    return _reported(operating.rollback(loading.load(config, overrides), release))


@flow(name="promote", flow_run_name=_run_name, persist_result=False)
def promote(config: str, release: str = "", overrides: Sequence[str] = ()) -> operating.Moved:
    """Make a release live, and end the hold.

    Args:
        config: The model's YAML file.
        release: The id to make live. Leave empty for the newest release.
        overrides: Changes to the config for this run alone, each as KEY.PATH=VALUE.
    """
    return _reported(operating.promote(loading.load(config, overrides), release))


def _reported(moved: operating.Moved) -> operating.Moved:
    get_run_logger().info(moved.summary)
    create_table_artifact([moved.model_dump()], description="Results")
    return moved
