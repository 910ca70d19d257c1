"""Changing which release is live: BigQuery, then `history.json`, then `latest.json`."""

import json
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

from coldchain.config.schema import Config
from coldchain.core.errors import TransientError
from coldchain.releases import contents
from coldchain.releases.destinations.base import Conflict, Destination
from coldchain.releases.history import History, as_served, read_history, read_pointer
from coldchain.releases.manifest import Manifest
from coldchain.releases.warehouse.imports import imports_of, models_of

ROUNDS = 8  # of losing a race to another publisher, each of which has then made progress


class Switch(NamedTuple):
    history: History
    before: str | None  # the release that readers got


def switch(
    config: Config,
    destination: Destination,
    decide: Callable[[History, str | None], History],
    uploaded: Manifest | None = None,
) -> Switch:
    """Apply `decide` to the history and the served release, and make everything follow its answer.

    Any release but the one just `uploaded` is checked to be whole before it goes live.
    """
    for lost in range(ROUNDS):
        served, _ = read_pointer(destination)
        stored, document = read_history(destination)
        history = decide(as_served(stored, served), served)
        manifest = uploaded if uploaded and uploaded.release == history.live else None
        # A run under a hold leaves the live models alone, unless it has a change to finish or a lost race to mend.
        if history.live and manifest is None and (not uploaded or lost or history.live != served):
            manifest = contents.whole_manifest(destination, history.live)
        with suppress(Conflict), _live_models(config, destination, manifest):
            if history != stored:
                destination.replace(document, history.to_json())
            return Switch(_point(destination), served)
        time.sleep(random.uniform(0, 0.1 * (lost + 1)))
    raise TransientError(f"Other publishers kept changing {destination.url}. Run again when they have finished.")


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
