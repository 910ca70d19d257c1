"""The small immutable values that stages hand on and keep in the cache.

Bytes stay in the store, and any `Blob` within a record is checked before a cached one is used. Signatures,
measurements, verdicts, trials, choices and samples also go into `manifest.json`, a stored format.
"""

import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints
from pydantic_core import to_json

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Record(BaseModel):
    # Errors can be infinite, and JSON has no number for that.
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")


class Blob(Record):
    """Bytes in the store, named by their SHA-256."""

    digest: Digest
    size: int


Files = dict[str, Blob]
"""A folder in the store, by relative POSIX path."""


def digest_of(*parts: object) -> str:
    """The SHA-256 of any mix of records and JSON values."""
    return hashlib.sha256(to_json(parts, inf_nan_mode="strings")).hexdigest()


Meaning = Literal["logits", "probabilities", "ids", "embedding", "values"]


class Snapshot(Record):
    """A fetched source: downloaded `files`, or a `path` on this machine that is read where it lies."""

    fingerprint: str = ""  # changes whenever the source's bytes do; empty for a function without weights
    files: Files = {}
    path: str | None = None
    size: int = 0
    chosen: str | None = None  # the file or step that was taken, by its path within the folder that the config names


class TensorSpec(Record):
    """A word is a dynamic dimension: axes with the same word have the same size. None is unknown rank."""

    dtype: str
    shape: tuple[int | str, ...] | None


class Signature(Record):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


class Step(Record):
    """Where a call stands among those that feed their `state` to one another."""

    rollout: Blob  # read with `read_rollout`
    index: int
    made_up: bool = False  # it continues the user's examples


class Example(Record):
    """One call of one entry point. Its blobs are read with `read_arrays`."""

    entry: str
    inputs: Blob
    labels: Blob | None = None  # {"labels": the class of each row}
    origin: Literal["given", "random", "cropped", "probe"] = "given"  # a probe serves the dead-model gate only
    held_out: bool = False  # calibration and the precision search never see it
    nudge: int = 0  # a seed for changing the last bits of inputs and weights, to see what rounding does to the source
    step: Step | None = None  # once the source has answered, `inputs` hold the state that it had here


class Traced(Record):
    """A source model as it is in this run."""

    digest: str  # of all that decides its answers: the program, its constants and its weights
    signatures: dict[str, Signature]
    examples: list[Example]
    weight_bytes: int
    constraints: list[str] = []  # on dynamic dimensions: the config's, and those that the model turned out to need

    @property
    def has_labels(self) -> bool:
        return any(example.labels for example in self.examples)


class SampleInput(Record):
    shape: tuple[int, ...]
    zeros: bool = False  # otherwise a fixed pattern


class SampleOutput(Record):
    shape: tuple[int, ...]
    stride: int
    values: list[float]  # every `stride`th


class Sample(Record):
    """A call that holds nothing of the user's examples, and the source model's answer if it gave one."""

    inputs: dict[str, SampleInput]
    outputs: dict[str, SampleOutput] = {}


class Reference(Record):
    """The source model's outputs, in the order of the examples."""

    outputs: list[Blob]
    widened: list[Blob | None] = []  # a 16-bit source's outputs when it computes in float32
    own_error: float = 0.0  # a 16-bit source's distance from its own float32 evaluation
    inputs: dict[int, Blob] = {}  # of the examples that it answered, by index, with its state
    samples: dict[str, Sample] = {}  # by entry point

    def completing(self, traced: Traced) -> Traced:
        """With the source's state in the examples, and without made-up steps that it could not take."""
        examples = [traced.examples[at].model_copy(update={"inputs": blob}) for at, blob in self.inputs.items()]
        return traced.model_copy(update={"examples": examples})


class StoredModel(Record):
    graph: Blob
    weights: list[Blob]
    assets: Files
    nodes: int


class Converted(Record):
    """See `graph/parameters.py`."""

    program: StoredModel
    weights: StoredModel


class Optimized(Record):
    """A model in the ops that one format accepts."""

    model: StoredModel
    nodes_before: int
    nodes_after: int


class Layer(Record):
    """A part of a model that can be quantized, or kept at higher precision, by itself."""

    name: str
    size: int  # bytes as float32
    error: float  # the relative error that quantizing it brings
    rounding: str = ""  # nearest, compensated, or "too few examples" to compensate
    measured: bool = False  # at the model's outputs; otherwise estimated from its own rounding


class Trial(Record):
    """One candidate that the precision search tried."""

    mode: str
    kept: int
    size: int
    error: float
    kl: float | None = None
    effort: int = 0
    relaxed: int = 0


class Estimate(Record):
    """A point on the curve that the precision search went by."""

    size: int
    error: float


class Choices(Record):
    """All that the precision search decides."""

    mode: str
    integer_only: bool = False  # every activation too, whatever its range does to it
    clips: bool = False  # an integer-only model's ranges leave out rare peaks
    effort: int = 0  # of rounding: 1 scales channels, and 2 also rotates them and compensates errors
    thrift: int = 0  # 1: at 4 bits, a scale for each channel in place of blocks; 2: no factors or rotations either
    bits: dict[str, int] = {}  # where more than the mode's; a layer gets the next width that it can have
    relaxed: dict[str, int] = {}  # 1: activations are rounded by their range on each call; 2: they stay float


class Artifact(Record):
    """The files of one target, as they will be published."""

    files: Files
    mode: str  # never "auto" or "fit"
    kept: list[str] = []  # layers left at higher precision
    layers: list[Layer] = []
    choices: Choices | None = None
    trials: list[Trial] = []
    curve: list[Estimate] = []
    notes: list[str] = []  # for people: why it is larger, slower or more simply rounded than they may expect

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.files.values())


class OutputError(Record):
    """How far one output is from the source model's."""

    entry: str
    output: str
    meaning: Meaning
    error: float
    kl: float | None = None  # mean over rows, in nats
    agreement: float | None = None  # share of rows with the source's top class, or of equal ids
    cosine: float | None = None  # of the worst row


class Timed(Record):
    """The call that a latency is of."""

    entry: str
    shapes: dict[str, tuple[int, ...]]  # of its inputs, but for the state


class Measurement(Record):
    """How an artifact did in one runtime."""

    runtime: str
    version: str
    error: float
    held_out_error: float | None = None
    load_seconds: float
    latency_seconds: float
    memory: int
    outputs: list[OutputError] = []
    correct: int = 0  # rows whose top class is their label
    labelled: int = 0
    timed: Timed | None = None
    tokens_per_second: float | None = None  # in decoding


STEP = r"step `([^`]+)`"


class Verdict(Record):
    gate: str
    passed: bool
    detail: str  # what was measured; for a failure, also the tensor or op at fault and the fix

    @property
    def steps(self) -> list[str]:
        """The steps of the source model that a failure blames."""
        return [] if self.passed else re.findall(STEP, self.detail)

    def located(self, lines: Mapping[str, str]) -> "Verdict":
        detail = re.sub(
            STEP, lambda step: f"{step[0]} at {lines[step[1]]}" if step[1] in lines else step[0], self.detail
        )
        return self.model_copy(update={"detail": detail})


class Validated(Record):
    """One target with its measurements. It may be published only if it `passed`."""

    name: str
    format: str
    quantize: str  # as configured
    artifact: Artifact
    max_error: float  # infinite for a target that is judged by `max_kl` alone
    max_kl: float | None = None
    measurements: list[Measurement]
    verdicts: list[Verdict]
    oldest_runtime: str
    sizes: dict[str, int] = {}  # the dynamic dimensions that it fixes
    nodes_before: int
    nodes_after: int

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)

    @property
    def error(self) -> float | None:
        return max((measurement.error for measurement in self.measurements), default=None)


class Baseline(Record):
    """The live release that a candidate's accuracy was compared with."""

    release: str | None  # None if there was none
    failures: list[str] = []  # why its targets could not answer today's examples


class Candidate(Record):
    """All that is known of a release before it is published, or when a gate has stopped it."""

    name: str
    traced: Traced
    reference: Reference
    targets: dict[str, Validated]
    assets: Files = {}
    source_file: str | None = None
    began: datetime | None = None  # when its run did
    baseline: Baseline | None = None  # None if it has no labels


class Published(Record):
    release: str
    status: Literal["released", "unchanged", "held"]
    url: str  # of the release's folder, without credentials
    reason: str | None = None  # why it is held
