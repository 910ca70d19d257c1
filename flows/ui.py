"""What a run leaves in the Prefect UI, and whether there is a Prefect server to leave it on."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from uuid import uuid4

from httpx import HTTPError
from prefect import Flow, get_run_logger
from prefect.artifacts import create_link_artifact, create_markdown_artifact, create_table_artifact
from prefect.client.schemas import FlowRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from coldchain.core.errors import TransientError, explain
from coldchain.core.redaction import redact
from coldchain.core.units import error_text, size_text
from coldchain.pipeline.outcome import Outcome, ReleaseError

P = ParamSpec("P")
T = TypeVar("T")

SERVED_FOLDER = "COLDCHAIN_UI_FOLDER"  # names the folder whose files the server that `serve` started will show
FORM_WORDS = {
    r"\b(with|as in|in) (`?)--set ": r"\1 the override \2",
    r"--set ": "override ",
    r"`?--no-publish`?": "`publish` turned off",
    r"`?--rerun-from (\w+)`?": r"`rerun_from` set to \1",
    r"--verbose\b": "COLDCHAIN_VERBOSE=1",
}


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


def current_run() -> FlowRun | None:
    return context.flow_run if (context := FlowRunContext.get()) else None


def run_name() -> str:
    """After the flow and the model, unless someone asked a deployment for this run: they may have named it."""
    run = current_run()
    if run and run.deployment_id and not run.auto_scheduled:
        return run.name
    return f"{flow_run.flow_name} {Path(flow_run.parameters['config']).stem}"


def in_the_forms_words(message: str) -> str:
    """A deployment's run has a form, and none of the command line's options."""
    if (run := current_run()) and run.deployment_id:
        for option, field in FORM_WORDS.items():
            message = re.sub(option, field, message)
    return message


def conclude(outcome: Outcome) -> Outcome:
    """Attach the results to the flow run, and fail it if the model failed."""
    outcome = outcome.model_copy(update={"error": outcome.error and in_the_forms_words(outcome.error)})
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
                _attach_report(outcome.report, _key(outcome.name, "report"))


def _attach_report(location: str, key: str) -> None:
    if link := _link(location):
        create_link_artifact(link, location, key)
    else:
        how = f"coldchain preview {shlex.quote(location)}"
        create_markdown_artifact(f"A web page cannot link to this report. To open it:\n\n    {how}", key)


def _key(name: str, kind: str) -> str:
    """Artifacts with one key form a history. Prefect allows few characters in it."""
    return re.sub("[^a-z0-9]+", "-", f"{name.lower()}-{kind}").strip("-")


def _rows(outcome: Outcome) -> list[dict[str, Any]]:
    model = {"model": outcome.name, "status": outcome.status, "release": outcome.release or ""}
    failed_otherwise = outcome.error if all(target.passed for target in outcome.targets) else None
    note = in_the_forms_words(outcome.reason or failed_otherwise or "")
    rows = [
        {
            **model,
            "target": target.name,
            "format": target.description,
            "size": size_text(target.size),
            "error": error_text(target.error, ""),
            "result": target.url or target.standing,
            "note": note,
        }
        for target in outcome.targets
    ]
    return rows or [{**model, "target": "", "format": "", "size": "", "error": "", "result": note, "note": ""}]


def _link(location: str) -> str | None:
    """Browsers do not follow a link from a web page to a file, so our own server gets a copy to show."""
    if location.startswith("gs://"):
        return location.replace("gs://", "https://storage.cloud.google.com/", 1)
    if "://" in location:
        return location if location.startswith(("http://", "https://")) else None
    if not (folder := os.environ.get(SERVED_FOLDER)):
        return None
    copy = Path(folder, "reports", f"{uuid4().hex}.html")
    with suppress(OSError):
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(location, copy)
        return f"/{Path(folder).name}/reports/{copy.name}"
    return None
