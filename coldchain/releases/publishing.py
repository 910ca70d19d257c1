"""The last stage: upload a validated release, and make it live unless something tells against that."""

from collections.abc import Mapping
from pathlib import Path

from coldchain.config.schema import Config
from coldchain.core.errors import GateError
from coldchain.core.records import Candidate, Published
from coldchain.releases import compatibility, contents, destinations, ordering
from coldchain.releases.destinations.base import Destination
from coldchain.releases.history import History, read_history, read_pointer
from coldchain.releases.manifest import Manifest, build
from coldchain.releases.switching import switch
from coldchain.releases.warehouse.imports import imports_of, models_of

HELD = "A rollback holds the live release."


class _BaselineReplaced(Exception):
    pass


def publish(config: Config, candidate: Candidate, copies: Mapping[str, Path] = {}) -> Published | None:
    """Safe to repeat after any failure, and writes nothing when the release is already live and whole.

    Returns None if it would replace another release than the one that its accuracy was compared with.
    """
    if stopped := [name for name, target in candidate.targets.items() if not target.passed]:
        raise GateError(f"{', '.join(stopped)} did not pass validation, so nothing of {candidate.name} is published.")
    manifest = build(config, candidate)
    release, reason = manifest.release, None
    with destinations.opened(config) as destination, destination.exclusive():
        destination.copies = dict(copies)
        wrote = contents.upload(destination, manifest, previous=read_pointer(destination)[0])
        checks = _check_in_bigquery(config, candidate, manifest, destination) if models_of(config) else []
        ordering.note(destination.url, release, candidate.began)

        def decide(past: History, _served: str | None) -> History:
            nonlocal reason
            reason = None if past.live == release else _reason_to_wait(config, destination, past, candidate, manifest)
            past = past.model_copy(update={"checked": tuple(dict.fromkeys([*past.checked, *checks]))})
            return _with_run(past, destination, release, candidate, reason)

        try:
            history, before = switch(config, destination, decide, manifest)
        except _BaselineReplaced:
            return None
    url = f"{destination.url}/{release}"
    reason = reason or (HELD if history.held else None)  # a rollback may have come in between
    if reason and history.live != release:
        return Published(release=release, status="held", url=url, reason=f"{reason}\n{_how_to_promote(release)}")
    return Published(release=release, status="released" if wrote or before != release else "unchanged", url=url)


def _reason_to_wait(
    config: Config, destination: Destination, history: History, candidate: Candidate, manifest: Manifest
) -> str | None:
    reasons = []
    if config.publish and config.publish.approval == "manual":
        reasons.append("It needs approval: `publish.approval` is manual.")
    if history.held:
        reasons.append(HELD)
    if ordering.overtakes(history, destination.url, history.live, candidate.began):
        reasons.append(f"The live release, {history.live}, is from a run that began after this one.")
    live = contents.manifest_if_sound(destination, history.live)
    if live and (breaks := compatibility.breaks(destination, live, manifest)):
        reasons.append("\n  ".join([f"It would break callers of the live release, {history.live}:", *breaks]))
    if candidate.baseline:
        if candidate.baseline.release != history.live and not reasons:
            raise _BaselineReplaced
        reasons += candidate.baseline.failures
    return "\n".join(reasons) or None


def _with_run(
    history: History, destination: Destination, release: str, candidate: Candidate, reason: str | None
) -> History:
    began = candidate.began
    others = {history.live, history.newest} - {release}
    overtaken = any(ordering.overtakes(history, destination.url, other, began) for other in others) or None
    if reason is None and history.live != release:
        return history.after("released", release, began=began, overtaken=overtaken)
    if history.newest == release or (overtaken and release in history.releases):
        return history
    return history.after("uploaded", release, began=began, overtaken=overtaken, reason=reason)


def _how_to_promote(release: str) -> str:
    return f"It is uploaded, and `coldchain promote CONFIG {release}` makes it live."


def _check_in_bigquery(config: Config, candidate: Candidate, manifest: Manifest, destination: Destination) -> list[str]:
    """Each import is checked once. A held release is checked too, since `promote` has no examples to do it with."""
    from coldchain.releases.warehouse.checking import check

    checks = {f"{manifest.release} {each.name}": each for each in imports_of(config, manifest, destination.root)}
    passed = read_history(destination)[0].checked
    for key, each in checks.items():
        if key not in passed:
            check(each, manifest.release, candidate)
    return list(checks)
