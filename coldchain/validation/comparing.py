"""Compare a converted model's answers with the source model's, one example at a time."""

import hashlib
import math
from dataclasses import dataclass, field

import numpy as np

from coldchain.records import Record
from coldchain.results import Example
from coldchain.store.arrays import Array, Arrays, pack, read_arrays
from coldchain.validation.error import mismatch, relative_error

ROUNDING = 1e-4
"""Source outputs that differ by no more than this do not show that the input matters."""


class Score(Record):
    """One example, by its worst output. The class counts are of its first output that has classes."""

    example: int
    entry: str
    held_out: bool
    output: str
    error: float
    problem: str | None = None
    rows: int = 0
    agreeing: int = 0
    labelled: int = 0
    correct: int = 0


@dataclass
class _Variation:
    """Whether one output changes from example to example, in the source model and in the converted one."""

    first: dict[tuple[int, ...], tuple[bytes, Array]] = field(default_factory=dict)  # by shape
    source_varies: bool = False
    varies: bool = False
    source_is_nonzero: bool = False
    is_nonzero: bool = False

    def add(self, got: Array, want: Array) -> None:
        digest = hashlib.sha256(pack({"": got})).digest()
        first_digest, first_want = self.first.setdefault(want.shape, (digest, want))
        self.varies |= digest != first_digest
        self.source_varies = self.source_varies or relative_error(want, first_want) > ROUNDING
        self.is_nonzero |= bool(got.astype(bool).any())
        self.source_is_nonzero |= want.dtype != object and bool((np.abs(want.astype(float)) > ROUNDING).any())

    @property
    def dead(self) -> bool:
        return (self.source_varies and not self.varies) or (self.source_is_nonzero and not self.is_nonzero)


class Comparison:
    def __init__(self) -> None:
        self.scores: list[Score] = []
        self._variations: dict[tuple[str, str], _Variation] = {}

    def add(self, number: int, example: Example, got: Arrays, want: Arrays) -> None:
        for name in want.keys() & got.keys():
            self._variations.setdefault((example.entry, name), _Variation()).add(got[name], want[name])
        if example.origin == "probe":
            return
        errors = {name: relative_error(got[name], want[name]) if name in got else math.inf for name in want}
        worst = max(errors, key=errors.__getitem__)
        self.scores.append(
            Score(
                example=number,
                entry=example.entry,
                held_out=example.held_out,
                output=worst,
                error=errors[worst],
                problem=mismatch(got[worst], want[worst]) if worst in got else "is missing",
                **(_class_counts(example, got, want) if math.isfinite(errors[worst]) else {}),
            )
        )

    def dead_outputs(self) -> list[str]:
        return sorted({output for (_, output), variation in self._variations.items() if variation.dead})


def _class_counts(example: Example, got: Arrays, want: Arrays) -> dict[str, int]:
    scored = [name for name, array in want.items() if array.dtype.kind == "f" and array.shape[-1:] > (1,)]
    if not scored or not want[scored[0]].size:
        return {}
    classes, source_classes = got[scored[0]].argmax(-1).ravel(), want[scored[0]].argmax(-1).ravel()
    counts = {"rows": classes.size, "agreeing": int((classes == source_classes).sum())}
    labels = read_arrays(example.labels)["labels"].ravel() if example.labels else None
    if labels is not None and labels.size == classes.size:
        counts |= {"labelled": labels.size, "correct": int((classes == labels).sum())}
    return counts
