"""What people do with published releases: go back, go forward, list and verify."""

from datetime import datetime
from typing import Literal

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.core.records import Record
from coldchain.releases import contents
from coldchain.releases.destinations import with_destination
from coldchain.releases.destinations.base import Destination
from coldchain.releases.history import Event, History, as_served, read_history, read_pointer
from coldchain.releases.manifest import Manifest
from coldchain.releases.switching import switch


class Moved(Record):
    name: str
    release: str  # live now
    before: str | None
    held: bool
    url: str
    manual: bool = False

    @property
    def summary(self) -> str:
        replaced = f", in place of {self.before}" if self.before not in (self.release, None) else ""
        later = "upload but do not go live, until `coldchain promote`" if self.held else "go live"
        later = "wait for their approval" if self.manual and not self.held else later
        return f"{self.name}: {self.release} is live{replaced}. Later runs {later}."


class Release(Record):
    release: str
    published: datetime
    live: bool
    newest: bool
    manifest: Manifest | None  # None if it is missing or damaged


class Overview(Record):
    url: str
    live: str | None
    held: bool
    releases: list[Release]  # newest first
    events: tuple[Event, ...]


def rollback(config: Config, release: str | None = None, requested: datetime | None = None) -> Moved:
    """Go back to a release (default: the one that was live before), and hold it there."""
    return with_destination(config, _Move(config, "rollback", release, requested).attempt)


def promote(config: Config, release: str | None = None, requested: datetime | None = None) -> Moved:
    """Make a release (default: the newest) live, and end the hold."""
    return with_destination(config, _Move(config, "promote", release, requested).attempt)


def overview(config: Config) -> Overview:
    def read(destination: Destination) -> Overview:
        history, served = state(destination)
        releases = [
            Release(
                release=release,
                published=published,
                live=release == served,
                newest=release == history.newest,
                manifest=contents.manifest_if_sound(destination, release),
            )
            for release, published in reversed(history.releases.items())
        ]
        return Overview(url=destination.url, live=served, held=history.held, releases=releases, events=history.events)

    return with_destination(config, read)


def verify(config: Config, release: str | None = None) -> tuple[str, list[str]]:
    """A release (default: the live one), and how it differs from its manifest."""

    def check(destination: Destination) -> tuple[str, list[str]]:
        chosen = named_or_live(destination, release)
        return chosen, contents.faults(destination, chosen)

    return with_destination(config, check)


def named_or_live(destination: Destination, release: str | None) -> str:
    history, served = state(destination)
    _require_releases(history, destination)
    if release:
        return _known(history, release)
    if history.live is None:
        raise ColdchainError(f"No release is live at {destination.url}: {history.newest} waits for promote. Name it.")
    if served is None:
        raise ColdchainError(f"{destination.url}/latest.json is missing or damaged. Run the config to restore it.")
    return served


class _Move:
    """One request. Its release is chosen once, so that a retry or a lost race does not go further back."""

    def __init__(
        self, config: Config, action: Literal["rollback", "promote"], named: str | None, requested: datetime | None
    ) -> None:
        self.config, self.action, self.named, self.requested = config, action, named, requested
        self.seen: History | None = None  # as it was at the request
        self.before: str | None = None
        self.wanted: str | None = None

    def attempt(self, destination: Destination) -> Moved:
        if self.seen is None:  # before the lock, which may wait for a publisher, and would create the folder
            history, self.before = state(destination)
            _require_releases(history, destination)
            stored = read_history(destination)[0].events if self.requested else ()
            earlier = tuple(event for event in stored if self.requested and event.at <= self.requested)
            self.seen = history if earlier == stored else History(events=earlier)
        with destination.exclusive():
            history, _ = switch(self.config, destination, self._decide)
        assert history.live and self.config.publish
        return Moved(
            name=self.config.name,
            release=history.live,
            before=self.before,
            held=history.held,
            url=f"{destination.url}/{history.live}",
            manual=self.config.publish.approval == "manual",
        )

    def _decide(self, history: History, served: str | None) -> History:
        if not self._is_done(history):
            self._require_unchanged(history)
        if self.wanted is None:
            self.wanted = _known(history, self.named) if self.named else _default(history, served, self.action)
        return history if self._is_done(history) else history.after(self.action, self.wanted)

    def _is_done(self, history: History) -> bool:
        return self.wanted is not None and (history.live, history.held) == (self.wanted, self.action == "rollback")

    def _require_unchanged(self, history: History) -> None:
        assert self.seen
        changes = {"live": (self.seen.live, history.live)}
        if self.action == "promote" and not self.named:
            changes["newest"] = (self.seen.newest, history.newest)
        for which, (then, now) in changes.items():
            if then != now:
                raise ColdchainError(
                    f"The {which} release changed from {then or 'none'} to {now} after this {self.action} was "
                    "requested, so it was not carried out. Look at `coldchain releases`, and ask again if it is needed."
                )


def _default(history: History, served: str | None, action: str) -> str:
    trail = history.trail
    if action == "promote":
        return history.newest or trail[-1]
    if not trail:
        raise ColdchainError(
            "No release is live yet, so there is nothing to roll back. `coldchain promote` makes one live."
        )
    if history.held and served not in (history.live, None):  # a rollback that was cut short
        return trail[-1]
    if len(trail) < 2:
        raise ColdchainError(
            f"No release was live before {history.live}, so there is none to go back to. "
            "To hold a particular release, name it: `coldchain releases` lists them."
        )
    return trail[-2]


def _known(history: History, wanted: str) -> str:
    """An id, or the start of just one. A release that BigQuery's check stopped is not in the history."""
    matches = [release for release in history.releases if release.startswith(wanted.lower())]
    if len(matches) != 1:
        recent = ", ".join(reversed((matches or list(history.releases))[-10:]))
        raise ConfigError(f"{wanted!r} names {'several releases' if matches else 'no release'}. Choose from: {recent}.")
    return matches[0]


def state(destination: Destination) -> tuple[History, str | None]:
    served, _ = read_pointer(destination)
    return as_served(read_history(destination)[0], served), served


def _require_releases(history: History, destination: Destination) -> None:
    if not history.events:
        raise ColdchainError(f"Nothing is published at {destination.url}. Release it first with `coldchain run`.")
