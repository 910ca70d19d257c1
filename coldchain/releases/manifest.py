"""`manifest.json`: what a release holds, where it came from, and how it did in each runtime.

This is a stored format, with the records that it holds. A field may be added with a default; any other change needs
a new `FORMAT_VERSION`. JSON has no infinite number, so an infinite error is the string "Infinity".
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime, NonNegativeInt, StringConstraints, ValidationError

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.core.records import (
    Candidate,
    Choices,
    Digest,
    Estimate,
    Example,
    Files,
    Measurement,
    Record,
    Sample,
    Signature,
    Trial,
    Validated,
    Verdict,
    digest_of,
)
from coldchain.core.redaction import redact
from coldchain.core.versions import libraries
from coldchain.store.rollouts import Decoding, read_rollout

FORMAT_VERSION = 1
ID_LENGTH = 12
LISTED_LAYERS = 10


def _within_its_folder(path: str) -> str:
    if "\\" in path or "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f"the name {path!r} would leave its folder")
    return path


ReleaseId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]+$")]
RelativePath = Annotated[str, AfterValidator(_within_its_folder)]


class Source(Record):
    url: str | None  # without credentials; None for a function without weights
    file: str | None = None  # the file or step that was taken, where `url` is a folder
    digest: str  # of the program, its constants and its weights
    weight_bytes: int
    own_error: float = 0.0  # a 16-bit source's distance from its own float32 evaluation


class Examples(Record):
    by_origin: dict[str, int]  # given, random, continued, cropped or probe
    held_out: int  # seen by neither calibration nor the precision search
    labelled: Digest | None = None  # of the examples that have labels: accuracies compare where it is equal


class File(Record):
    sha256: Digest
    size: NonNegativeInt


class Layer(Record):
    name: str
    size: int  # bytes as float32
    error: float
    measured: bool  # at the model's outputs; otherwise estimated from its own rounding


class Target(Record):
    format: str
    quantize: str  # as configured
    mode: str  # as chosen
    files: dict[RelativePath, File]  # within the target's folder
    size: int
    error: float | None  # the worst of any runtime; None if the model never ran
    max_error: float  # infinite for a target that is judged by `max_kl` alone
    max_kl: float | None = None
    measurements: list[Measurement]
    gates: list[Verdict]
    kept_layers: list[str]  # at higher precision than `mode`
    worst_layers: list[Layer]
    trials: list[Trial]
    choices: Choices | None = None
    curve: list[Estimate] = []
    notes: list[str] = []
    nodes_before: int
    nodes_after: int
    oldest_runtime: str
    sizes: dict[str, int] = {}  # the dynamic dimensions that it fixes
    bigquery: str | None = None
    integer_io: bool = False

    @property
    def passed(self) -> bool:
        return all(gate.passed for gate in self.gates)

    @property
    def runs_in_browser(self) -> bool:
        return self.format == "tfjs" or any(each.runtime in ("browser", "gpu") for each in self.measurements)


class State(Record):
    feeds: dict[str, str]  # each input, and the output that feeds it on the next call
    order: list[str]  # entry points that give the first state, and last the one that rolls it forward
    steps: int  # the most calls of that one that were validated in a row
    decoding: Decoding | None = None


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    release: ReleaseId
    name: str
    created: AwareDatetime
    source: Source
    signatures: dict[str, Signature]
    constraints: list[str] | None = None  # which the release checks; None if it is older than the checks
    examples: Examples
    libraries: dict[str, str]
    targets: dict[RelativePath, Target]
    assets: dict[RelativePath, File] = {}  # within the folder `assets`
    checks: Digest | None = None  # of the examples and the gates that it was judged by
    state: State | None = None
    samples: dict[str, Sample] = {}  # by entry point

    @property
    def passed(self) -> bool:
        return all(target.passed for target in self.targets.values())

    @property
    def files(self) -> dict[str, File]:
        """Every target's files and the assets, by their paths within the release."""
        return _files_of(self.targets, self.assets)

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def release_id(files: Mapping[str, File]) -> str:
    """The start of the SHA-256 of what `sha256sum` prints for the files, in order of their paths."""
    listing = "".join(f"{files[path].sha256}  {path}\n" for path in sorted(files))
    return hashlib.sha256(listing.encode()).hexdigest()[:ID_LENGTH]


def build(config: Config, candidate: Candidate) -> Manifest:
    """Describe a release, whether it passed its gates or not."""
    traced = candidate.traced
    targets = {name: _describe(target, config) for name, target in candidate.targets.items()}
    labelled = [(example.entry, example.inputs, example.labels) for example in traced.examples if example.labels]
    origins = Counter("continued" if each.step and each.step.made_up else each.origin for each in traced.examples)
    assets = _listed(candidate.assets)
    return Manifest(
        release=release_id(_files_of(targets, assets)),
        name=candidate.name,
        created=datetime.now(UTC).replace(microsecond=0),
        source=Source(
            url=config.source.url and redact(config.source.url),
            file=candidate.source_file,
            digest=traced.digest,
            weight_bytes=traced.weight_bytes,
            own_error=candidate.reference.own_error,
        ),
        signatures=traced.signatures,
        constraints=traced.constraints,
        examples=Examples(
            by_origin=dict(origins),
            held_out=sum(example.held_out for example in traced.examples),
            labelled=digest_of(labelled) if labelled else None,
        ),
        libraries=libraries(),
        targets=targets,
        assets=assets,
        checks=digest_of(traced.examples, config.model_dump(include={"targets", "meanings"})),
        state=_state(traced.examples),
        samples=candidate.reference.samples,
    )


def parse(data: bytes) -> Manifest:
    """Read the manifest of this or any earlier format version. Fields that it does not know are skipped."""
    try:
        fields: Any = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _damaged(f"it is not JSON ({error})") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged("it has no format_version")
    if version > FORMAT_VERSION:
        raise ColdchainError(
            f"manifest.json has format version {version}, and this coldchain reads up to {FORMAT_VERSION}. "
            "Upgrade coldchain."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise _damaged(f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}") from None


def _damaged(reason: str) -> ColdchainError:
    return ColdchainError(f"manifest.json is damaged: {reason}. Run the release's config again to replace it.")


def _files_of(targets: Mapping[str, Target], assets: Mapping[str, File]) -> dict[str, File]:
    folders = [*((name, target.files) for name, target in targets.items()), ("assets", assets)]
    return {f"{folder}/{path}": file for folder, files in folders for path, file in files.items()}


def _listed(files: Files) -> dict[str, File]:
    return {path: File(sha256=blob.digest, size=blob.size) for path, blob in files.items()}


def _state(examples: Sequence[Example]) -> State | None:
    if not (step := max((each.step for each in examples if each.step), key=lambda step: step.index, default=None)):
        return None
    rollout = read_rollout(step.rollout)
    entries = [call.entry for call in rollout.calls[: step.index + 1]]
    return State(
        feeds=rollout.state,
        order=list(dict.fromkeys(entries)),
        steps=entries.count(entries[-1]),
        decoding=rollout.decoding,
    )


def _describe(target: Validated, config: Config) -> Target:
    artifact = target.artifact
    # An estimate is of a layer's own rounding, so it does not rank against an error measured at the outputs.
    worst = sorted(artifact.layers, key=lambda layer: (layer.measured, layer.error), reverse=True)
    return Target(
        format=target.format,
        quantize=target.quantize,
        mode=artifact.mode,
        files=_listed(artifact.files),
        size=artifact.size,
        error=target.error,
        max_error=target.max_error,
        max_kl=target.max_kl,
        measurements=target.measurements,
        gates=[each.model_copy(update={"detail": redact(each.detail)}) for each in target.verdicts],
        kept_layers=artifact.kept,
        worst_layers=[Layer(**layer.model_dump()) for layer in worst[:LISTED_LAYERS]],
        trials=artifact.trials,
        choices=artifact.choices,
        curve=artifact.curve,
        notes=artifact.notes,
        nodes_before=target.nodes_before,
        nodes_after=target.nodes_after,
        oldest_runtime=target.oldest_runtime,
        sizes=target.sizes,
        bigquery=getattr(config.targets.get(target.name), "bigquery", None),
        integer_io=getattr(config.targets.get(target.name), "integer_io", False),
    )
