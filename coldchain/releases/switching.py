"""Changing which release is live: BigQuery, then `history.json`, then `latest.json`."""

import json
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from coldchain.config.schema import Config
from coldchain.core.errors import TransientError
from coldchain.releases import contents
from coldchain.releases.destinations import opened
from coldchain.releases.destinations.base import Conflict, Destination
from coldchain.releases.history import History, as_served, read_history, read_pointer
from coldchain.releases.manifest import Manifest
from coldchain.releases.warehouse.imports import imports_of, models_of, possible_imports

ROUNDS = 8  # of losing a race to another publisher, each of which has then made progress


def switch(
    config: Config,
    destination: Destination,
    decide: Callable[[History, str | None], History],
    uploaded: Manifest | None = None,
) -> tuple[History, str | None]:
    """Apply `decide` to the history and the served release, and make everything follow its answer.

    Any release but the one just `uploaded` is checked to be whole before it goes live.
    Returns the new history, and the release that readers got before.
    """
    for lost in range(ROUNDS):
        served, _ = read_pointer(destination)
        stored, document = read_history(destination)
        history = decide(as_served(stored, served), served)
        manifest = uploaded if uploaded and uploaded.release == history.live else None
        # A run whose release waits does not check the live one, unless it has a change to finish or has lost a race.
        if history.live and manifest is None and (not uploaded or lost or history.live != served):
            manifest = contents.whole_manifest(destination, history.live)
        try:
            with _live_models(config, destination, manifest):
                if history != stored:
                    destination.replace(document, history.to_json())
                history = _point(destination)
        except Conflict:
            time.sleep(random.uniform(0, 0.1 * (lost + 1)))
            continue
        except Exception:
            with suppress(Exception):  # what was put back may itself have been overtaken
                _follow_pointer(config, destination)
            raise
        _follow_pointer(config, destination)
        return history, served
    raise _busy(destination)


def mend(config: Config) -> None:
    """After a publisher was killed: stop its BigQuery jobs, and undo those that ended all the same."""
    from coldchain.releases.warehouse.client import BigQueryModel

    for name in models_of(config).values():
        BigQueryModel(name).await_jobs(cancel=True)
    with opened(config) as destination:
        _follow_pointer(config, destination)
        if not read_history(destination)[0].live:  # it was the first release
            for model in map(BigQueryModel, models_of(config).values()):
                if (origin := model.origin()) and origin.path.startswith(f"gs://{destination.root}/"):
                    model.drop()


def _follow_pointer(config: Config, destination: Destination) -> None:
    """BigQuery has no conditional write. So whoever changes a model or the pointer looks again, until they agree."""
    if not models_of(config):
        return
    from coldchain.releases.warehouse.deploying import realigned

    for _ in range(ROUNDS):
        served = read_pointer(destination)[0]
        manifest = contents.manifest_if_sound(destination, served)
        imports = possible_imports(config, manifest, destination.root) if manifest else []
        passed = read_history(destination)[0].checked
        checked = [each.target for each in imports if f"{served} {each.name}" in passed]
        if not realigned(imports, destination.root, checked) and read_pointer(destination)[0] == served:
            return
    raise _busy(destination)


def _busy(destination: Destination) -> TransientError:
    return TransientError(f"Other publishers kept changing {destination.url}. Run again when they have finished.")


def _live_models(config: Config, destination: Destination, manifest: Manifest | None) -> AbstractContextManager[None]:
    if manifest is None or not models_of(config):
        return nullcontext()
    from coldchain.releases.warehouse.deploying import replaced

    return replaced(imports_of(config, manifest, destination.root))


def _point(destination: Destination) -> History:
    """Bring `latest.json` in line with the history, which another publisher may have moved on meanwhile."""
    while True:
        served, document = read_pointer(destination)
        history, _ = read_history(destination)
        if history.live in (served, None):
            return history
        with suppress(Conflict):
            destination.replace(document, json.dumps({"release": history.live}).encode() + b"\n")
