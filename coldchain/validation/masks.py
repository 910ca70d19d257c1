"""Numbers that stand for "nothing here". They must match by position, and are no part of what an output varies by."""

from dataclasses import dataclass

import numpy as np

from coldchain.store.arrays import Array

HUGE = 5e3  # BERT adds -1e4 to what it masks
FAR = 1e8
APART = 4  # times the range of all other numbers
LEVELS = 3  # masks that are added on top of each other
TOLERANCE = 0.02  # of a mask's distance from the data


@dataclass(frozen=True)
class Masks:
    """Numbers beyond `low` and `high` are masks, and so are those that are not finite."""

    low: float
    high: float
    middle: float  # of the data
    fills_below: bool  # with a huge negative number, as masked logits do

    def where(self, array: Array) -> Array | None:
        if self.low < array.min(initial=self.middle) and array.max(initial=self.middle) < self.high:
            return None
        return ~((array > np.float64(self.low)) & (array < np.float64(self.high)))

    def missed(self, got: Array, want: Array) -> Array:
        """The differences at masked positions, which are zero where the mask is there."""
        with np.errstate(invalid="ignore", over="ignore"):
            difference = np.subtract(got, want, dtype=np.float64)
            return np.where(np.abs(difference) > TOLERANCE * np.abs(want - np.float64(self.middle)), difference, 0)


def find(samples: Array) -> Masks:
    data = samples[np.isfinite(samples)]
    if not data.size:
        return Masks(-np.inf, np.inf, 0.0, fills_below=False)
    low = high = None
    for _ in range(LEVELS):
        below = _edge(data, may_be_added=True)
        if below is not None:
            low, data = below, data[data > below]
        above = None if 0 <= data.min() <= data.max() <= 1 else _edge(-data, may_be_added=False)  # 1 is certainty
        if above is not None:
            high, data = -above, data[data < -above]
        if below is None and above is None:
            break
    far = max(FAR, 1e3 * float(np.abs(data).max()))  # for masks that only other examples have
    fills_below = bool(np.isneginf(samples).any()) or (low is not None and low < -HUGE / 2)
    return Masks(-far if low is None else low, far if high is None else high, float(data.mean()), fills_below)


def _edge(data: Array, may_be_added: bool) -> float | None:
    """A number between the least values and the rest, if the least are a mask."""
    least = float(data.min())
    is_huge = least < -HUGE
    # A mask that is added leaves a trace of the data, where one that is selected repeats exactly.
    is_least = data <= (0.99 * least if is_huge and may_be_added else least)
    rest = data[~is_least]
    if not rest.size or np.count_nonzero(is_least) < 2:
        return None
    bottom, top = float(rest.min()), float(rest.max())
    is_round = (
        abs(np.median(data[is_least]) / float(f"{least:.0e}") - 1) < 0.01 if is_huge and least > -1e308 else False
    )
    repeats = np.count_nonzero(data == least) * 2 > np.count_nonzero(is_least)
    stands_apart = bottom - least > APART * (top - bottom) > 0 and (repeats or is_round)
    return least / 2 + bottom / 2 if stands_apart or (repeats and least < min(-FAR, 1.4 * bottom)) else None
