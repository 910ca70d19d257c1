"""What a run leaves in the Prefect UI, and whether there is a Prefect server to leave it on."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from httpx import HTTPError
from prefect import Flow, get_run_logger
from prefect.artifacts import create_link_artifact, create_table_artifact
from prefect.context import FlowRunContext, TaskRunContext
from prefect.settings import get_current_settings

from coldchain.core.errors import TransientError, explain
from coldchain.core.redaction import redact
from coldchain.core.units import size_text
from coldchain.pipeline.outcome import Outcome, ReleaseError

P = ParamSpec("P")
T = TypeVar("T")


def orchestrated(flow: Flow[P, T]) -> Callable[P, T]:
    """The flow, or its plain function where no server is set: a temporary one takes 13 s, and nobody would see it."""
    url = get_current_settings().api.url

    def on_server(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return flow(*arguments, **options)
        except (RuntimeError, HTTPError) as error:  # a model's own failures end in its outcome, so this is Prefect's
            if not isinstance(explain(error), TransientError):
                raise
        fix = "Start it, or unset PREFECT_API_URL to run without one."
        raise TransientError(redact(f"The Prefect server at {url} does not answer. {fix}"))

    return on_server if url or FlowRunContext.get() or TaskRunContext.get() else flow.fn


def conclude(outcome: Outcome) -> Outcome:
    """Attach the results to the flow run, and fail it if the model failed."""
    attach_results([outcome])
    if outcome.status == "failed":
        raise ReleaseError(outcome)
    return outcome


def attach_results(outcomes: Sequence[Outcome]) -> None:
    if not FlowRunContext.get():
        return
    for outcome in outcomes:
        details = {"release": outcome.release, "at": outcome.url, "report": outcome.report}
        said = [f"{outcome.name} {outcome.status}", *(f"{word} {value}" for word, value in details.items() if value)]
        get_run_logger().info(", ".join(said))
        if outcome.reason:
            get_run_logger().warning(outcome.reason)
    with suppress(HTTPError):  # the release stands, whatever becomes of its table
        rows = [row for outcome in outcomes for row in _rows(outcome)]
        create_table_artifact(rows, _key(outcomes[0].name if len(outcomes) == 1 else "batch", "results"))
        for outcome in outcomes:
            if outcome.report:
                create_link_artifact(_link(outcome.report), outcome.report, _key(outcome.name, "report"))


def _key(name: str, kind: str) -> str:
    """Artifacts with one key form a history. Prefect allows few characters in it."""
    return re.sub("[^a-z0-9]+", "-", f"{name.lower()}-{kind}").strip("-")


def _rows(outcome: Outcome) -> list[dict[str, Any]]:
    model = {"model": outcome.name, "status": outcome.status, "release": outcome.release or ""}
    rows = [
        {
            **model,
            "target": target.name,
            "format": target.description,
            "size": size_text(target.size),
            "error": "" if target.error is None else f"{target.error:.2g}",
            "result": target.url or ("passed" if target.passed else "stopped"),
        }
        for target in outcome.targets
    ]
    return rows or [{**model, "target": "", "format": "", "size": "", "error": "", "result": outcome.error}]


def _link(location: str) -> str:
    if location.startswith("gs://"):
        return location.replace("gs://", "https://storage.cloud.google.com/", 1)
    return location if "://" in location else Path(location).as_uri()
