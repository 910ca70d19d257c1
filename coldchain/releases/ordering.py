"""Which run began later. The checkpoint that it read is the newer one, whichever run finishes first."""

from datetime import UTC, datetime, timedelta

from coldchain.core.records import Record
from coldchain.releases.history import History
from coldchain.store import cache

CLOCKS_DIFFER = timedelta(seconds=5)


class LastRun(Record):
    began: datetime


def note(url: str, release: str, began: datetime | None) -> None:
    """A run that changes nothing writes nothing to the destination, so the store remembers when it began."""
    if began and not overtakes(History(), url, release, began):
        cache.save((url, release), LastRun(began=began))


def overtakes(history: History, url: str, release: str | None, began: datetime | None) -> bool:
    """Whether a run that began after `began` has produced the release."""
    if release is None or began is None:
        return False
    runs = [cache.lookup((url, release), LastRun), *(event for event in history.events if event.release == release)]
    plausible = datetime.now(UTC) + CLOCKS_DIFFER  # one machine with a wrong clock must not hold back all others
    return any(run and run.began and began < run.began < plausible for run in runs)
