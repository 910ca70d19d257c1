"""What differs between two published releases."""

from collections.abc import Iterator, Mapping

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.core.records import Record
from coldchain.core.units import size_text
from coldchain.releases import compatibility, contents, operating
from coldchain.releases.destinations import with_destination
from coldchain.releases.destinations.base import Destination
from coldchain.releases.manifest import File, Manifest, Target, release_id

Facts = Iterator[tuple[str, object]]


class Change(Record):
    what: str
    old: str | None  # None where a release lacks it
    new: str | None


class Difference(Record):
    old: str
    new: str
    changes: list[Change]
    breaks: list[str]  # callers of the old release


def between(config: Config, old: str | None = None, new: str | None = None) -> Difference:
    """By default, from the live release to the newest."""

    def compare(destination: Destination) -> Difference:
        first = _manifest(destination, operating.named_or_live(destination, old))
        newest = new or operating.state(destination)[0].newest
        second = _manifest(destination, operating.named_or_live(destination, newest))
        breaks = compatibility.breaks(destination, first, second)
        return Difference(old=first.release, new=second.release, changes=changes(first, second), breaks=breaks)

    return with_destination(config, compare)


def changes(old: Manifest, new: Manifest) -> list[Change]:
    were = {what: str(fact) if fact else None for what, fact in _facts(old, new)}
    are = {what: str(fact) if fact else None for what, fact in _facts(new, old)}
    compared = (Change(what=what, old=were.get(what), new=are.get(what)) for what in are | were)
    return [change for change in compared if change.old != change.new]


def _manifest(destination: Destination, release: str) -> Manifest:
    if manifest := contents.manifest_if_sound(destination, release):
        return manifest
    raise ColdchainError(f"The manifest of {release} cannot be read. `coldchain verify CONFIG {release}` says why.")


def _facts(manifest: Manifest, other: Manifest) -> Facts:
    yield "source", "/".join(filter(None, (manifest.source.url, manifest.source.file)))
    yield "program and weights", manifest.source.digest[:12]
    for entry, signature in manifest.signatures.items():
        for side, tensors in (("input", signature.inputs), ("output", signature.outputs)):
            yield from ((f"{entry} {side} {name}", compatibility.text_of(each)) for name, each in tensors.items())
    yield "constraints", ", ".join(manifest.constraints or ())
    for name, target in manifest.targets.items():
        yield f"target {name}", f"{target.format}, {target.mode}, {size_text(target.size)}"
        if name in other.targets:
            yield from ((f"target {name} {what}", fact) for what, fact in _of_target(target, other.targets[name]))
    yield from ((f"asset {path}", _content({path: file})) for path, file in manifest.assets.items())
    yield "examples", ", ".join(f"{count} {origin}" for origin, count in manifest.examples.by_origin.items())
    yield "labelled examples", (manifest.examples.labelled or "")[:12]
    yield from ((name, version) for name, version in manifest.libraries.items() if name in other.libraries)


def _of_target(target: Target, other: Target) -> Facts:
    yield "files", _content(target.files)
    yield "error", None if target.error is None else f"{target.error:.2g}"
    yield "layers kept finer", len(target.kept_layers)
    yield "oldest runtime", target.oldest_runtime
    yield "BigQuery model", target.bigquery
    for first in target.measurements[:1]:
        yield "accuracy", first.labelled and f"{first.correct / first.labelled:.1%} of {first.labelled} rows"
        yield from ((f"KL of {each.entry} {each.output}", each.kl and f"{each.kl:.2g}") for each in first.outputs)
        if target.files != other.files:  # the same bytes differ only by the noise of measuring
            yield "latency", f"{first.latency_seconds * 1e3:.3g} ms"
            yield "memory", size_text(first.memory)


def _content(files: Mapping[str, File]) -> str:
    digest = next(iter(files.values())).sha256[:12] if len(files) == 1 else release_id(files)
    return f"{digest}, {size_text(sum(file.size for file in files.values()))}"
