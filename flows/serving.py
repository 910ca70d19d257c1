"""A deployment for each config, and a runner that starts their scheduled and requested runs."""

import asyncio
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from httpx import HTTPError
from prefect import Flow, get_client
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.flows.release import release
from coldchain.flows.rollback import promote, rollback
from coldchain.workers.admission import models_at_once

POLL_SECONDS = 2  # so that a run asked for in the UI starts while one is still looking


def deployments(file: Path, config: Config, overrides: Sequence[str], with_rollback: bool) -> list[RunnerDeployment]:
    """Each holds the config's path rather than its contents, so that every run reads it afresh."""

    def deploy(flow: Flow[..., Any], **options: Any) -> RunnerDeployment:
        return RunnerDeployment.from_flow(
            flow,
            name=config.name,
            description=(flow.description or "").partition("\n")[0],
            parameters={"config": str(file.absolute())} | ({"overrides": list(overrides)} if overrides else {}),
            entrypoint_type=EntrypointType.MODULE_PATH,
            **options,
        )

    schedules = [Cron(config.schedule.cron, timezone=config.schedule.timezone)] if config.schedule else []
    return [deploy(release, schedules=schedules), *map(deploy, (rollback, promote) if with_rollback else ())]


@contextmanager
def registered(served: Sequence[RunnerDeployment]) -> Iterator[Runner]:
    """Create or update the deployments, and pause them afterwards, so that late runs do not pile up."""
    # The runner would pause them itself, but not if it is stopped while it starts.
    runner = Runner(name="coldchain", limit=models_at_once(), query_seconds=POLL_SECONDS, pause_on_shutdown=False)
    with ExitStack() as exits:
        try:
            for deployment in served:
                exits.callback(_pause, runner.add_deployment(deployment))
        except (HTTPError, DeploymentApplyError) as error:
            raise ColdchainError(
                f"The Prefect server at {get_current_settings().api.url} did not take the deployments: {error}. "
                "Start it, or unset PREFECT_API_URL to have one started here."
            ) from None
        yield runner


def run(runner: Runner) -> None:
    """Until Ctrl-C or SIGTERM, which cancel the runs in progress."""

    async def until_stopped() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, runner.handle_sigterm)
        await runner.start()

    asyncio.run(until_stopped())


def _pause(deployment: Any) -> None:
    with suppress(HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        client.pause_deployment(deployment)
