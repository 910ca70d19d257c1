"""A deployment for each config, and runners that start their scheduled and requested runs."""

import asyncio
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from httpx import HTTPError
from prefect import Flow, get_client
from prefect.client.schemas.filters import (
    DeploymentFilter,
    DeploymentFilterId,
    FlowRunFilter,
    FlowRunFilterExpectedStartTime,
    FlowRunFilterState,
    FlowRunFilterStateType,
)
from prefect.client.schemas.objects import StateType
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.states import Cancelled
from prefect.types.entrypoint import EntrypointType

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.flows.release import release
from coldchain.flows.rollback import UNSERVED, promote, rollback
from coldchain.workers.admission import models_at_once

POLL_SECONDS = 1  # so that a run asked for in the UI starts while one is still looking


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
def registered(served: Sequence[RunnerDeployment]) -> Iterator[list[Runner]]:
    """Create or update the deployments, and pause them afterwards, so that late runs do not pile up."""
    # The runners would pause them, but not if they are stopped while they start.
    new_runner = partial(Runner, query_seconds=POLL_SECONDS, pause_on_shutdown=False)
    releases = new_runner(name="coldchain", limit=models_at_once())
    moves = new_runner(name="coldchain-moves", limit=None)  # a rollback never waits behind a release
    with ExitStack() as exits:
        try:
            for deployment in served:
                runner = releases if deployment.flow_name == release.name else moves
                exits.callback(_pause, added := runner.add_deployment(deployment))
                if runner is moves:
                    _cancel_overdue(added)
        except (HTTPError, DeploymentApplyError) as error:
            raise ColdchainError(
                f"The Prefect server at {get_current_settings().api.url} did not take the deployments: {error}. "
                "Start it, or unset PREFECT_API_URL to have one started here."
            ) from None
        yield [releases, moves] if any(each.flow_name != release.name for each in served) else [releases]


def run(runners: Sequence[Runner]) -> None:
    """Until Ctrl-C or SIGTERM, which cancel the runs in progress."""

    asked = asyncio.Event()

    async def stop() -> None:
        await asked.wait()
        while not all(runner.started for runner in runners):  # one that is starting cannot stop cleanly
            await asyncio.sleep(0.1)
        await asyncio.gather(*(runner.astop() for runner in runners))

    def listen() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, asked.set)

    async def until_stopped() -> None:
        listen()  # a runner's first step takes long enough for Ctrl-C to come within it
        running = asyncio.gather(*(runner.start() for runner in runners), stop())
        await asyncio.sleep(0)  # each runner takes SIGTERM for itself as it starts
        listen()
        await running

    asyncio.run(until_stopped())


def _cancel_overdue(deployment: Any) -> None:
    overdue = FlowRunFilter(
        state=FlowRunFilterState(type=FlowRunFilterStateType(any_=[StateType.SCHEDULED])),
        expected_start_time=FlowRunFilterExpectedStartTime(before_=datetime.now(UTC)),
    )
    its_own = DeploymentFilter(id=DeploymentFilterId(any_=[deployment]))
    with get_client(sync_client=True) as client:
        for each in client.read_flow_runs(flow_run_filter=overdue, deployment_filter=its_own):
            client.set_flow_run_state(each.id, Cancelled(message=UNSERVED), force=True)


def _pause(deployment: Any) -> None:
    with suppress(HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        client.pause_deployment(deployment)
