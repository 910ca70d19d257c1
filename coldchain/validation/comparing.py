"""Compare a converted model's answers with the source model's, one example at a time."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from coldchain.core.differences import relative_error
from coldchain.core.records import Meaning, OutputError, Record
from coldchain.store.arrays import Array, Arrays, pack, read_arrays
from coldchain.validation.meanings import top_classes
from coldchain.validation.measure import Reading, summary
from coldchain.validation.standard import Case, Standard, classes_of, surveys

ROUNDING = 1e-4
"""Source outputs that differ by no more than this do not show that the input matters."""


class Score(Record):
    """One example. The class counts are of its entry point's classifying output."""

    example: int
    entry: str
    held_out: bool
    readings: dict[str, Reading]
    meanings: dict[str, Meaning]
    rows: int = 0
    agreeing: int = 0
    labelled: int = 0
    correct: int = 0
    steps: int = 0  # calls that went before it, on the model's own state


def summaries(scores: Iterable[Score]) -> list[OutputError]:
    readings: dict[tuple[str, str, Meaning], list[Reading]] = defaultdict(list)
    for score in scores:
        for name, reading in score.readings.items():
            readings[score.entry, name, score.meanings[name]].append(reading)
    return [summary(*output, each) for output, each in readings.items()]


@dataclass
class _Response:
    """Whether one output changes from example to example, in the source model and in the converted one."""

    first: dict[tuple[int, ...], tuple[bytes, Array]] = field(default_factory=dict)  # by shape
    source_varies: bool = False
    varies: bool = False
    source_is_nonzero: bool = False
    is_nonzero: bool = False

    def add(self, got: Array, want: Array) -> None:
        if self.varies and self.is_nonzero:
            return
        digest = hashlib.sha256(pack({"": got})).digest()
        first_digest, first_want = self.first.setdefault(want.shape, (digest, want))
        self.varies |= digest != first_digest
        self.is_nonzero |= bool(got.astype(bool).any())
        if not (self.varies or self.source_varies or want is first_want):
            self.source_varies = relative_error(want, first_want) > ROUNDING
        if not self.is_nonzero:
            self.source_is_nonzero |= want.dtype != object and bool((np.abs(want.astype(float)) > ROUNDING).any())

    @property
    def dead(self) -> bool:
        return (self.source_varies and not self.varies) or (self.source_is_nonzero and not self.is_nonzero)


class Comparison:
    def __init__(self, standard: Standard) -> None:
        self.scores: list[Score] = []
        self.surveys = surveys(standard)
        self._responses: dict[tuple[str, str], _Response] = defaultdict(_Response)

    def add(self, case: Case, got: Arrays) -> None:
        example, want = case.example, read_arrays(case.want)
        for name in want.keys() & got.keys():
            self._responses[example.entry, name].add(got[name], want[name])
        if example.origin == "probe":
            return
        survey = self.surveys[example.entry]
        widened = [read_arrays(case.widened)] if case.widened else []
        nudged = [read_arrays(blob) for blob in case.nudged]

        def read(name: str) -> Reading:
            if name not in got:
                return Reading(error=math.inf, problem="is missing")
            yardstick = survey.yardsticks[name]
            others = widened + nudged if yardstick.meaning == "ids" else widened
            return yardstick.read(got[name], want[name], [answers[name] for answers in others if name in answers])

        main = survey.classifier
        self.scores.append(
            Score(
                example=case.number,
                entry=example.entry,
                held_out=example.held_out,
                steps=example.step.index if example.step else 0,
                readings={name: read(name) for name in want},
                meanings=survey.meanings,
                **(_class_counts(case, got.get(main), want[main], survey.meanings[main]) if main else {}),
            )
        )

    def dead_outputs(self) -> list[str]:
        return sorted({output for (_, output), response in self._responses.items() if response.dead})


def _class_counts(case: Case, got: Array | None, want: Array, meaning: Meaning) -> dict[str, int]:
    """A missing or misshapen answer gets every row wrong. A negative label marks a row that has none."""
    if not want.size:
        return {}
    labels = classes_of(read_arrays(case.example.labels)["labels"], want, meaning) if case.example.labels else None
    binary = want.shape[-1:] <= (1,) or (labels is not None and labels.size == want.size)
    theirs = top_classes(want, meaning, binary)
    ours = top_classes(got, meaning, binary) if got is not None and got.shape == want.shape else None
    counts = {"rows": theirs.size, "agreeing": 0 if ours is None else int((ours == theirs).sum())}
    if labels is not None:
        known = labels >= 0 if labels.dtype.kind in "if" and meaning != "ids" else np.ones(labels.shape, bool)
        counts |= {"labelled": int(known.sum()), "correct": 0 if ours is None else int((ours == labels)[known].sum())}
    return counts
