"""How far one output is from the source model's, by what it means and what it varies by. NumPy alone.

yardstick = Yardstick("logits", the source's answers)
reading = yardstick.read(got, want)
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from coldchain.core.differences import mismatch
from coldchain.core.records import Meaning, OutputError, Record
from coldchain.store.arrays import Array
from coldchain.validation import masks, meanings
from coldchain.validation.variation import EPSILON, FEW, OverRows, Variation

SAMPLED = 1 << 21  # numbers of the source's answers that say what an output varies by
LARGEST_SAMPLE = 1 << 19  # beyond this, positions along leading axes count as samples
PIECE = 1 << 23  # numbers that are compared at once
ROUNDING_MARGIN = 3  # times what a nudge does to the source
MOST_ROUNDING = 0.1  # a source that rounding moves further than this proves nothing
OFFSET_WEIGHT = 0.25  # of an error that all the logits of a row share, which softmax drops


class Reading(Record):
    """One output on one example."""

    error: float = 0.0
    problem: str | None = None  # what is wrong, where that is more than a matter of degree
    typical: float = 0.0  # of an output whose rows have few numbers: the root mean square of their errors
    excused: float = 0.0  # the error that rounding in the source itself accounts for
    rows: int = 0
    agreeing: int = 0  # rows with the source's top class, or equal ids
    telling: int = 0  # ids other than the commonest one
    kl: float | None = None  # mean over `rows`
    cosine: float | None = None


def summary(entry: str, output: str, meaning: Meaning, readings: Sequence[Reading]) -> OutputError:
    """Over several examples. Ids are counted over all of them, and other errors are the worst row's."""
    rows, agreeing = sum(each.rows for each in readings), sum(each.agreeing for each in readings)
    error = max((each.error for each in readings), default=0.0)
    error = max(error, math.sqrt(sum(each.typical**2 for each in readings) / max(len(readings), 1)))
    if meaning == "ids" and math.isfinite(error):
        error = _share(rows - agreeing, sum(each.telling for each in readings))
    divergences = [each.kl * each.rows for each in readings if each.kl is not None]
    return OutputError(
        entry=entry,
        output=output,
        meaning=meaning,
        error=error,
        kl=sum(divergences) / rows if divergences and rows else None,
        agreement=agreeing / rows if rows and meaning in ("logits", "probabilities", "ids") else None,
        cosine=min((each.cosine for each in readings if each.cosine is not None), default=None),
    )


def measure(
    got: Sequence[Array], want: Sequence[Array], meaning: Meaning | None = None, name: str = "output"
) -> OutputError:
    """One output over several calls."""
    yardstick = Yardstick(name, want, meaning)
    return summary("", name, yardstick.meaning, [yardstick.read(*pair) for pair in zip(got, want, strict=True)])


class Yardstick:
    def __init__(
        self,
        name: str,
        answers: Sequence[Array],
        meaning: Meaning | None = None,
        shapes: Collection[tuple[int, ...]] = (),
        reads_ids: bool = False,
    ) -> None:
        """`answers` are the source's to differing inputs, and `shapes` all others that the output takes."""
        self._rounding: Array | float = 0.0
        self._views: list[Variation] = []
        self._exclusive = True
        is_text, is_whole = answers[0].dtype.kind in "OSU", answers[0].dtype.kind in "iub"
        if meaning == "ids" or is_text or (is_whole and meaning is None):
            self.meaning: Meaning = "ids"
        else:
            self.meaning = self._fit(name, answers, meaning, {*shapes, *(each.shape for each in answers)}, reads_ids)
        if self.meaning == "ids":
            self._views = []
            ids, counts = np.unique(np.concatenate([each.ravel()[:SAMPLED] for each in answers]), return_counts=True)
            self._commonest = ids[counts.argmax()] if ids.size > 1 else None

    @property
    def has_negligible_channels(self) -> bool:
        return any(view.has_negligible_channels for view in self._views)

    def allow_for(self, nudged: Array, want: Array) -> None:
        """Take note of how far the source's own answer moves when only rounding differs."""
        if self._views and want.size and not mismatch(nudged, want):
            moved = ROUNDING_MARGIN * self._errors(nudged, want)
            most = math.inf if self.has_negligible_channels else MOST_ROUNDING
            self._rounding = np.maximum(self._rounding, np.minimum(moved, most))

    def read(self, got: Array, want: Array, also_right: Sequence[Array] = ()) -> Reading:
        """`also_right` are the source's answers under other rounding. A number between them has no error."""
        for other in also_right:
            if got.shape == want.shape == other.shape:
                want = _nearest(got, want, other, between=self.meaning != "ids")
        if self.meaning == "ids" and got.shape == want.shape:
            return self._read_ids(got, want)
        if problem := mismatch(got, want):
            return Reading(error=math.inf, problem=problem)
        if not want.size:
            return Reading()
        errors = np.nan_to_num(self._errors(got, want), nan=math.inf, posinf=math.inf)
        error, excused = float(np.maximum(errors - self._rounding, 0).max()), np.minimum(errors, self._rounding).max()
        typical = 0.0
        if self._rows(want)[0].size < FEW and 0 < error < math.inf:
            # The worst of many rows is far from their average when each has few numbers, so it counts half.
            typical, error = float(np.maximum(self._errors(got, want, np.mean) - self._rounding, 0).max()), error / 2
        return Reading(error=error, typical=typical, excused=excused, **self._figures(got, want))

    def _fit(
        self,
        name: str,
        answers: Sequence[Array],
        meaning: Meaning | None,
        shapes: set[tuple[int, ...]],
        reads_ids: bool,
    ) -> Meaning:
        self._is_flat = len({len(shape) for shape in shapes}) > 1
        self._is_one_row = self._is_flat or (len(answers[0].shape) < 2 and len(shapes) == 1)
        laid_out = [self._rows(np.broadcast_to(answers[0].dtype.type(0), shape)).shape for shape in shapes]
        self._pooled = pooled = _pooled_axes(laid_out)
        samples = np.concatenate([_samples(self._rows(each), pooled, SAMPLED // len(answers)) for each in answers])
        self._masks = masks.find(samples)
        if (masked := self._masks.where(samples)) is not None:
            samples[masked] = np.nan
        self._views = [Variation(samples, pooled)]
        rows = self._vectors(answers)
        if answers[0].dtype.kind == "c":
            return "values"
        meaning = meaning or meanings.infer(name, rows, self._masks.fills_below, reads_ids)
        self._exclusive = meanings.are_exclusive(rows) if meaning == "probabilities" else rows.shape[1] > 1
        width, is_image = samples.shape[-1], samples.ndim > 4 and samples.shape[-1] <= 4
        if width > 1 and not is_image:
            centred = _centred(np.nan_to_num(samples), np.isnan(samples))
            if np.nansum(np.square(samples)) > 2 * np.square(centred).sum():  # an offset of each row could hide damage
                self._views.append(Variation(np.where(np.isnan(samples), np.nan, centred), pooled))
        return meaning

    def _vectors(self, answers: Sequence[Array]) -> Array:
        """Some vectors along the last axis, with NaN at masks."""
        first = self._rows(answers[0])
        alike = [rows for rows in map(self._rows, answers) if rows.shape[-1] == first.shape[-1]]
        rows = np.concatenate([_samples(each, range(each.ndim - 1), SAMPLED // 8 // len(alike)) for each in alike])
        rows = rows.reshape(len(rows), first.shape[-1])
        masked = self._masks.where(rows)
        return rows if masked is None else np.where(masked, np.nan, rows)

    def _rows(self, array: Array) -> Array:
        """Real numbers on at least two axes, of which the first is the rows."""
        if self._is_one_row:
            array = array.reshape(1, array.size)
        elif array.ndim == 1:
            array = array[:, None]
        return np.ascontiguousarray(array).view(array.real.dtype) if array.dtype.kind == "c" else array

    def _errors(self, got: Array, want: Array, over_rows: OverRows = np.max) -> Array:
        """By each criterion. Most of a vocabulary's logits never come near the top, so theirs count half."""
        got, want = self._rows(got.astype(want.dtype) if want.dtype.kind == "c" else got), self._rows(want)
        axis = max(self._pooled, key=lambda axis: want.shape[axis] * (axis < want.ndim - 1), default=want.ndim - 1)
        count = min(math.ceil(want.size / PIECE), want.shape[axis]) if axis < want.ndim - 1 else 1
        pieces = zip(np.array_split(got, count, axis), np.array_split(want, count, axis), strict=True)
        errors: Array = np.max([self._errors_of_piece(*piece, over_rows) for piece in pieces], axis=0)
        return errors / 2 if self.meaning == "logits" and want.shape[-1] > meanings.VOCABULARY else errors

    def _errors_of_piece(self, got: Array, want: Array, over_rows: OverRows) -> Array:
        is_large = want.size > SAMPLED // 8 and want.dtype == np.float32 and 1e-9 < self._views[0].peak < 1e9
        dtype = "float32" if is_large else "float64"
        got, want = got.astype(dtype, copy=False), want.astype(dtype, copy=False)
        with np.errstate(all="ignore"):
            difference = got - want
            last_bits = np.abs(want) * (2 * EPSILON)
            difference -= np.clip(difference, -last_bits, last_bits, out=last_bits)
            if (masked := self._masks.where(want)) is not None:
                difference[masked] = self._masks.missed(got[masked], want[masked])
                want = np.where(masked, 0, want)
            centred = _centred(difference, masked) if self.meaning == "logits" or self._views[1:] else difference
            if self.meaning == "logits" and self._exclusive:
                difference = centred + OFFSET_WEIGHT * (difference - centred)
            terms = [self._views[0].errors(difference, want, masked, over_rows)]
            terms += [view.errors(centred, _centred(want, masked), masked, over_rows) for view in self._views[1:]]
        return np.concatenate(terms)

    def _figures(self, got: Array, want: Array) -> dict[str, Any]:
        if want.dtype.kind == "c":
            return {}
        got, want = self._rows(got), self._rows(want)
        if self.meaning == "embedding":
            return {"cosine": float(meanings.cosines(got, want).min(initial=1))}
        if self.meaning == "values":
            return {}
        ours, theirs = (meanings.top_classes(each, self.meaning, want.shape[-1] == 1) for each in (got, want))
        divergences = meanings.divergences(got, want, self.meaning, self._exclusive)
        kl = float(divergences.mean()) if divergences.size else 0.0
        return {"rows": ours.size, "agreeing": int((ours == theirs).sum()), "kl": math.inf if math.isnan(kl) else kl}

    def _read_ids(self, got: Array, want: Array) -> Reading:
        if got.dtype.kind == "f" and (problem := mismatch(got, want)):
            return Reading(error=math.inf, problem=problem)
        if got.dtype.kind == "f":
            got, want = np.rint(got), np.rint(want)
        wrong = int(np.count_nonzero((got != want) & (want == want)))  # NaN has matched by position
        telling = want.size if self._commonest is None else int(np.count_nonzero(want != self._commonest))
        return Reading(error=_share(wrong, telling), rows=want.size, agreeing=want.size - wrong, telling=telling)


def _share(wrong: int, telling: int) -> float:
    """Always answering the commonest id, such as the background, gives 1."""
    return wrong / max(telling, wrong, 1)


def _nearest(got: Array, want: Array, other: Array, between: bool) -> Array:
    if between and want.dtype.kind == "f":
        nearest = np.clip(got, np.fmin(want, other), np.fmax(want, other))
        return np.where(np.isfinite(nearest) | (got == other), nearest, want).astype(want.dtype)
    return np.where(got == other, other, want).astype(want.dtype)


def _pooled_axes(shapes: Sequence[tuple[int, ...]]) -> list[int]:
    pooled = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    for axis in range(len(shapes[0]) - 1):
        fixed = math.prod(size for other, size in enumerate(shapes[0]) if other not in pooled)
        if fixed > LARGEST_SAMPLE and axis not in pooled:
            pooled.append(axis)
    return sorted(pooled)


def _samples(array: Array, pooled: Sequence[int], most: int) -> Array:
    """Evenly spread positions along the pooled axes, on a new first axis. About `most` numbers."""
    shape = [1 if axis in pooled else size for axis, size in enumerate(array.shape)]
    count = math.prod(array.shape[axis] for axis in pooled)
    samples = np.moveaxis(array, list(pooled), range(len(pooled))).reshape(count, *shape)
    wanted = min(count, max(4, most // max(1, math.prod(shape))))
    return np.array(samples[np.linspace(0, count - 1, wanted).astype(int)], np.float64)


def _centred(array: Array, masked: Array | None) -> Array:
    """Without each vector's mean. Masked positions have no say, and stay as they are."""
    if masked is None:
        centred: Array = array - array.mean(-1, keepdims=True)
        return centred
    mean = array.sum(-1, keepdims=True, where=~masked) / np.maximum((~masked).sum(-1, keepdims=True), 1)
    return np.where(masked, array, array - mean.astype(array.dtype))
