"""What every target of a model is held to: the source's answers, and what they show of each output."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from coldchain.core.errors import ConfigError
from coldchain.core.records import Blob, Example, Meaning, Record, Reference, Traced, digest_of
from coldchain.store.arrays import Array, Arrays, read_arrays
from coldchain.validation.measure import SAMPLED, Yardstick

FEWEST_CLASSIFIED = 8  # fewer rows may share a class by chance
KEPT = 4 * SAMPLED  # numbers of each output that are held at once


class Case(Record):
    number: int  # of the example, from 1
    example: Example
    want: Blob
    widened: Blob | None = None  # the answer of a 16-bit source in float32
    nudged: list[Blob] = []  # its answers when the last bits of inputs and weights are changed


def cases_of(traced: Traced, reference: Reference) -> list[Case]:
    answers = enumerate(zip_longest(traced.examples, reference.outputs, reference.widened), 1)
    return [Case(number=at, example=each, want=want, widened=wide) for at, (each, want, wide) in answers]


class Standard(Record):
    cases: list[Case]
    meanings: dict[str, Meaning] = {}  # as the config gives them
    needs_kl: bool = False


def require_outputs(meanings: Mapping[str, Meaning], traced: Traced) -> None:
    types = {name: spec.dtype for each in traced.signatures.values() for name, spec in each.outputs.items()}
    for name, meaning in meanings.items():
        if name not in types:
            raise ConfigError(f"`meanings` names `{name}`, which is no output. Choose from {', '.join(types)}.")
        if types[name].startswith(("string", "complex")) and meaning not in ("ids", "values"):
            raise ConfigError(f"The output `{name}` is {types[name]}, so it cannot be {meaning}. Correct `meanings`.")


class Survey:
    """Of one entry point. It reads each of the source's answers once."""

    def __init__(self, entry: str, standard: Standard) -> None:
        cases = [case for case in standard.cases if case.example.entry == entry]
        cases.sort(key=lambda case: ("given", "random", "probe", "cropped").index(case.example.origin))
        inputs = read_arrays(cases[0].example.inputs).values()
        self.entry, self.fault = entry, None
        self._has_floats = any(array.dtype.kind == "f" for array in inputs)
        self._answers: dict[str, list[Array]] = defaultdict(list)
        self._shapes: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        self._distinct: dict[str, set[bytes]] = defaultdict(set)
        self._asked: dict[Blob, int] = {}  # the rows of each input that must show that the source listens
        for case in cases:
            self._note(case, read_arrays(case.want))
        reads_ids = any(array.dtype.kind == "i" for array in inputs)

        def yardstick(name: str, meaning: Meaning | None) -> Yardstick:
            return Yardstick(name, self._answers[name], meaning, self._shapes[name], reads_ids)

        self.yardsticks = {name: yardstick(name, standard.meanings.get(name)) for name in self._answers}
        labelled = next((case for case in cases if case.example.labels), None)
        self.classifier = self._classifier(labelled)
        name, has_kl = self.classifier, {"logits", "probabilities"} & set(self.meanings.values())
        is_undecided = name and name not in standard.meanings and self.meanings[name] == "values"
        if name and is_undecided and not has_kl and (labelled or standard.needs_kl):
            are_shares = all(((each >= 0) & (each <= 1)).all() for each in self._answers[name])
            self.yardsticks[name] = yardstick(name, "probabilities" if are_shares else "logits")
        self.fault = self.fault or self._deafness(cases[0].example.origin)
        self._answers.clear()
        for case in cases:
            for blob in case.nudged:
                want = read_arrays(case.want)
                for name, nudged in read_arrays(blob).items():
                    self.yardsticks[name].allow_for(nudged, want[name])

    @property
    def meanings(self) -> dict[str, Meaning]:
        return {name: yardstick.meaning for name, yardstick in self.yardsticks.items()}

    def _note(self, case: Case, want: Arrays) -> None:
        origin = case.example.origin
        is_real, is_new = origin in ("given", "random"), case.example.inputs not in self._asked
        rows = min((len(array) if array.ndim > 1 else array.size for array in want.values()), default=0)
        # A probe only reorders whole numbers, which a bag of words would not notice.
        is_asked = is_real or (origin == "probe" and (self._has_floats or rows > 2))
        if is_asked:
            self._asked[case.example.inputs] = rows if origin == "given" else 0
        for name, array in want.items():
            self._shapes[name].add(array.shape)
            held = self._answers[name]
            has_room = len(held) < 2 or sum(each.size for each in held) < KEPT
            if not held or (has_room and is_new and (is_real or len(held) < 2)):
                held.append(array)
            if is_asked and len(self._distinct[name]) < 2:
                self._distinct[name] |= _fingerprints(array)
            if is_real and not self.fault and array.dtype.kind in "fc" and np.isnan(array).any() and not _has_nan(case):
                fix = "Check the checkpoint for NaNs" + (", or give real `examples`" if origin == "random" else "")
                self.fault = f"gives NaN in `{name}` of {self.entry} on example {case.number} ({origin}). {fix}."

    def _deafness(self, origin: str) -> str | None:
        """One constant output may be meant, such as a detector's anchors, unless it is the model's verdict."""
        constant = [name for name in self.yardsticks if len(self._distinct[name]) == 1]
        verdicts = [name for name in constant if self.meanings[name] in ("logits", "probabilities")]
        if len(self._asked) < 2 or not (verdicts or (constant and len(constant) == len(self.yardsticks))):
            return None
        only_ids = all(self.meanings[name] == "ids" for name in constant)
        if only_ids and sum(self._asked.values()) < FEWEST_CLASSIFIED:
            return None
        fix = "give real `examples`" if origin == "random" else "give examples that it tells apart"
        return (
            f"gives one and the same `{(verdicts or constant)[0]}` for all {len(self._asked)} differing examples of "
            f"{self.entry}. Check that the checkpoint holds trained weights, or {fix}."
        )

    def _classifier(self, labelled: Case | None) -> str | None:
        """The output whose top classes are counted: one that fits the labels, by its meaning, then the narrowest."""
        answers = read_arrays(labelled.want) if labelled else {name: held[0] for name, held in self._answers.items()}
        labels = read_arrays(labelled.example.labels)["labels"] if labelled and labelled.example.labels else None
        order: Sequence[Meaning] = ("logits", "probabilities", "ids", "values", "embedding")

        def rank(name: str) -> tuple[int, int]:
            width = width_of(answers[name])
            return max(1, order.index(self.meanings[name])), 0 if labels is None else width if width > 1 else 1 << 30

        def fits(name: str) -> bool:
            if labels is not None:
                return classes_of(labels, answers[name], self.meanings[name]) is not None
            is_scored = self.meanings[name] in ("logits", "probabilities", "ids")
            return is_scored or (answers[name].dtype.kind == "f" and width_of(answers[name]) > 1)

        return min(filter(fits, answers), key=rank, default=None)


def width_of(array: Array) -> int:
    return int(array.shape[-1]) if array.ndim else 1


def classes_of(labels: Array, answer: Array, meaning: Meaning) -> Array | None:
    """Each row's class, if the labels fit the answer. They may be one-hot."""
    if meaning == "ids":
        return labels.ravel() if labels.size == answer.size else None
    if answer.dtype.kind != "f" or labels.dtype.kind not in "iubf" or not answer.size:
        return None
    width = width_of(answer)
    if width > 1 and labels.size * width == answer.size:
        return labels.ravel()
    if labels.size != answer.size:
        return None
    if width > 1 and labels.ndim > 1 and np.allclose(labels.reshape(answer.shape).sum(-1), 1):
        classes: Array = labels.reshape(answer.shape).argmax(-1).ravel()
        return classes
    return labels.ravel() if np.isin(labels, (0, 1)).all() else None


_surveyed: dict[str, dict[str, Survey]] = {}


def surveys(standard: Standard) -> dict[str, Survey]:
    """By entry point. The trials of a search share them."""
    if (key := digest_of(standard)) not in _surveyed:
        _surveyed.clear()
        entries = dict.fromkeys(case.example.entry for case in standard.cases)
        _surveyed[key] = {entry: Survey(entry, standard) for entry in entries}
    return _surveyed[key]


def _has_nan(case: Case) -> bool:
    """NaN may well come out where it went in."""
    return any(
        array.dtype.kind in "fc" and np.isnan(array).any() for array in read_arrays(case.example.inputs).values()
    )


def _fingerprints(array: Array) -> set[bytes]:
    """A digest that leaves out repeats of one row, so that answers of different lengths compare."""
    if array.dtype == object:
        return {repr(item).encode() for item in array.flat}
    if not array.size:
        return set()
    rows = array.reshape(-1, width_of(array)) if array.ndim > 1 else array.reshape(1, -1)
    if (rows == rows[0]).all():
        array = rows[0, :1] if (rows[0] == rows[0, 0]).all() else rows[0]
    elif (array == array[0]).all():
        array = array[0]
    return {hashlib.sha256(np.ascontiguousarray(array + array.dtype.type(0)).data).digest()}  # -0 is 0
