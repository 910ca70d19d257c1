"""How a run ended for one model: what `--json` prints and the Python API returns."""

from typing import Literal

from pydantic import Field

from coldchain.config.schema import Stage
from coldchain.core.errors import ColdchainError
from coldchain.core.records import OutputError, Record

Status = Literal["released", "unchanged", "held", "validated", "failed"]


class StageRun(Record):
    stage: Stage
    part: str | None = None  # the format that was optimized, or the target that was quantized or validated
    cached: bool
    started: float  # Unix time
    seconds: float
    attempts: int = 1


class TargetSummary(Record):
    name: str
    format: str
    quantize: str  # the mode that was written
    kept: list[str]  # layers left at higher precision
    size: int
    error: float | None
    passed: bool
    url: str | None = None
    outputs: list[OutputError] = Field(default=[], repr=False)  # in its first runtime
    accuracy: float | None = None
    notes: list[str] = []
    failed_gates: list[str] = []
    tokens_per_second: float | None = None

    @property
    def standing(self) -> str:
        """Of a target that has no `url`."""
        gates = f"the {' and '.join(self.failed_gates)} gate{'s' if self.failed_gates[1:] else ''}"
        return "not published" if self.passed else f"stopped by {gates}"

    @property
    def description(self) -> str:
        mode = "" if self.quantize == "none" else f" {self.quantize}"
        return f"{self.format}{mode}{f', {len(self.kept)} kept finer' if self.kept else ''}"


class Outcome(Record):
    name: str
    status: Status
    release: str | None = None
    error: str | None = None
    reason: str | None = None  # why it is held
    bad_config: bool = Field(default=False, repr=False)
    url: str | None = None
    report: str | None = None
    constraints: list[str] = []  # on dynamic dimensions, stated or assumed
    targets: list[TargetSummary] = []
    stages: list[StageRun] = Field(default=[], repr=False)  # they would fill a notebook's cell


class ReleaseError(ColdchainError):
    """A model was not released. `outcome` has what was done and measured before it stopped."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.error or ""
