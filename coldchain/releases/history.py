"""`history.json`: what was published and when, which release should be live, and whether it is held.

A change is recorded here first, and `latest.json` follows. If a crash comes between the two, readers still get
the release that they had, and the next command finishes the change or replaces it.
"""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import AwareDatetime, ValidationError

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Record
from coldchain.releases.destinations.base import Destination, Document
from coldchain.releases.manifest import ReleaseId

Action = Literal["released", "uploaded", "rollback", "promote"]  # an uploaded release did not go live


class Event(Record):
    at: AwareDatetime
    action: Action
    release: ReleaseId
    began: AwareDatetime | None = None  # when the run that made the release did
    overtaken: bool | None = None  # by a run that began later
    reason: str | None = None  # why an uploaded release did not go live


class History(Record):
    format_version: Literal[1] = 1
    events: tuple[Event, ...] = ()
    checked: tuple[str, ...] = ()  # "<release> <model>" for each BigQuery check that has passed

    @property
    def trail(self) -> list[str]:
        """The way back: the live release is last, and each follows the one that it replaced."""
        trail: list[str] = []
        for event in self.events:
            if event.action == "rollback" and event.release in trail:
                while trail[-1] != event.release:
                    trail.pop()
            elif event.action != "uploaded" and trail[-1:] != [event.release]:
                trail.append(event.release)
        return trail

    @property
    def live(self) -> str | None:
        return next((event.release for event in reversed(self.events) if event.action != "uploaded"), None)

    @property
    def held(self) -> bool:
        moves = (event.action for event in reversed(self.events) if event.action in ("rollback", "promote"))
        return next(moves, None) == "rollback"

    @property
    def newest(self) -> str | None:
        """What the run that began last produced."""
        runs = (event for event in reversed(self.events) if event.action in ("released", "uploaded"))
        return next((event.release for event in runs if not event.overtaken), None)

    @property
    def releases(self) -> dict[str, datetime]:
        """When each was first published, oldest first."""
        first: dict[str, datetime] = {}
        for event in self.events:
            first.setdefault(event.release, event.at)
        return first

    def after(self, action: Action, release: str, **details: Any) -> Self:
        event = Event(at=datetime.now(UTC), action=action, release=release, **details)
        return self.model_copy(update={"events": (*self.events, event)})

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=2, exclude_none=True).encode() + b"\n"


class Pointer(Record):
    """`latest.json`."""

    release: ReleaseId


def read_pointer(destination: Destination) -> tuple[str | None, Document]:
    """The release that readers get. None if `latest.json` is missing or damaged."""
    document = destination.read("latest.json")
    try:
        return Pointer.model_validate_json(document.data or b"").release, document
    except ValidationError:
        return None, document


def read_history(destination: Destination) -> tuple[History, Document]:
    document = destination.read("history.json")
    try:
        return History() if document.data is None else History.model_validate_json(document.data), document
    except ValidationError:
        raise ColdchainError(
            f"{destination.url}/history.json is damaged, or from a newer coldchain, so whether the live release is "
            "held is unknown. Restore the file, or delete it to start a new history with no hold."
        ) from None


def as_served(history: History, served: str | None) -> History:
    """The history, corrected by what `latest.json` really says."""
    if served is None or served == history.live:
        return history
    if not history.events:
        return history.after("released", served)
    *earlier, last = history.events
    if last.action == "released" and History(events=tuple(earlier)).live == served:
        # Its publisher stopped short of `latest.json`, so a rollback must not take it for a former live release.
        return history.model_copy(update={"events": (*earlier, last.model_copy(update={"action": "uploaded"}))})
    return history
