"""The last stage: upload a validated release, and make it live unless a rollback holds another."""

from coldchain.config.schema import Config
from coldchain.errors import GateError
from coldchain.releases import contents, destinations
from coldchain.releases.destinations.base import Destination
from coldchain.releases.history import History, read_history, read_pointer
from coldchain.releases.manifest import Manifest, build
from coldchain.releases.switching import switch
from coldchain.results import Candidate, Published
from coldchain.warehouse.imports import imports_of, models_of


def publish(config: Config, candidate: Candidate) -> Published:
    """Safe to repeat after any failure, and writes nothing when the release is already live and whole."""
    if stopped := [name for name, target in candidate.targets.items() if not target.passed]:
        raise GateError(f"{', '.join(stopped)} did not pass validation, so nothing of {candidate.name} is published.")
    manifest = build(config, candidate)
    release = manifest.release
    with destinations.opened(config) as destination, destination.exclusive():
        wrote = contents.upload(destination, manifest, previous=read_pointer(destination)[0])
        checks = _check_in_bigquery(config, candidate, manifest, destination) if models_of(config) else []
        history, before = switch(config, destination, lambda past, _: _with_run(past, release, checks), manifest)
    url = f"{destination.url}/{release}"
    if history.held and history.live != release:
        return Published(release=release, status="held", url=url)
    return Published(release=release, status="released" if wrote or before != release else "unchanged", url=url)


def _with_run(history: History, release: str, checks: list[str]) -> History:
    history = history.model_copy(update={"checked": tuple(dict.fromkeys([*history.checked, *checks]))})
    if not history.held and history.live != release:
        return history.after("released", release)
    return history if history.newest == release else history.after("uploaded", release)


def _check_in_bigquery(config: Config, candidate: Candidate, manifest: Manifest, destination: Destination) -> list[str]:
    """Each import is checked once. A held release is checked too, since `promote` has no examples to do it with."""
    from coldchain.warehouse.checking import check

    checks = {f"{manifest.release} {each.name}": each for each in imports_of(config, manifest, destination.root)}
    passed = read_history(destination)[0].checked
    for key, each in checks.items():
        if key not in passed:
            check(each, manifest.release, candidate)
    return list(checks)
