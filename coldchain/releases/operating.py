"""What people do with published releases: go back, go forward, list and verify."""

from contextlib import suppress
from datetime import datetime
from typing import Literal

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.core.records import Record
from coldchain.releases import contents, destinations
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

    @property
    def summary(self) -> str:
        replaced = f", in place of {self.before}" if self.before not in (self.release, None) else ""
        later = "upload but do not go live, until `coldchain promote`" if self.held else "go live"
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


def rollback(config: Config, release: str | None = None) -> Moved:
    """Go back to a release (default: the one that was live before), and hold it there."""
    return _move(config, "rollback", release)


def promote(config: Config, release: str | None = None) -> Moved:
    """Make a release (default: the newest) live, and end the hold."""
    return _move(config, "promote", release)


def overview(config: Config) -> Overview:
    with destinations.opened(config) as destination:
        history, served = _state(destination)
        releases = []
        for release, published in reversed(history.releases.items()):
            manifest = None
            with suppress(ColdchainError):
                manifest = contents.read_manifest(destination, release)
            live, newest = release == served, release == history.newest
            releases.append(Release(release=release, published=published, live=live, newest=newest, manifest=manifest))
    return Overview(url=destination.url, live=served, held=history.held, releases=releases, events=history.events)


def verify(config: Config, release: str | None = None) -> tuple[str, list[str]]:
    """A release (default: the live one), and how it differs from its manifest."""
    with destinations.opened(config) as destination:
        history, served = _state(destination)
        _require_releases(history, destination)
        if not (release := _known(history, release) if release else served):
            raise ColdchainError(f"{destination.url}/latest.json is missing or damaged. Run the config to restore it.")
        return release, contents.faults(destination, release)


def _move(config: Config, action: Literal["rollback", "promote"], wanted: str | None) -> Moved:
    with destinations.opened(config) as destination:
        _require_releases(_state(destination)[0], destination)  # before the lock, which would create the folder

        def decide(history: History, served: str | None) -> History:
            nonlocal wanted  # chosen once, so that a second round after a lost race does not go further back
            wanted = _known(history, wanted) if wanted else _default(history, served, action)
            if (history.live, history.held) == (wanted, action == "rollback"):
                return history
            return history.after(action, wanted)

        with destination.exclusive():
            history, before = switch(config, destination, decide)
    live = history.trail[-1]
    return Moved(name=config.name, release=live, before=before, held=history.held, url=f"{destination.url}/{live}")


def _default(history: History, served: str | None, action: str) -> str:
    trail = history.trail
    if action == "promote":
        return history.newest or trail[-1]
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


def _state(destination: Destination) -> tuple[History, str | None]:
    served, _ = read_pointer(destination)
    return as_served(read_history(destination)[0], served), served


def _require_releases(history: History, destination: Destination) -> None:
    if not history.events:
        raise ColdchainError(f"Nothing is published at {destination.url}. Release it first with `coldchain run`.")
