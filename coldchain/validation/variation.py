"""What an output varies by, along each of its axes, and errors in those units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coldchain.store.arrays import Array

EPSILON = float(np.finfo(np.float32).eps)
ALIKE = 4  # channels whose spreads are within this ratio share a scale
ALIKE_SCORES = 10
CHANCE = 1e-3  # that few samples make an ordinary channel or row look small
OUTLYING = 4  # times the deviation that three samples in four stay under
SPOT = 4  # one channel or one vector may be this much worse than its row
FEW = 8  # with fewer numbers than this it may be twice as bad again

OverRows = Callable[[Array], Any]  # the maximum or the mean


@dataclass(frozen=True)
class Channels:
    """The positions along one axis. Those of a group are of like size, and each group is judged alone."""

    axis: int
    scale: Array
    groups: list[Array]


class Variation:
    """Of arrays whose first axis is the rows. Along `pooled` axes every position is one more sample."""

    def __init__(self, samples: Array, pooled: Sequence[int]) -> None:
        """`samples` has one more axis in front, size 1 on the pooled axes, and NaN at masks."""
        finite = samples[np.isfinite(samples)]
        self.are_scores = bool(finite.size and finite.min() >= 0 and finite.max() <= 1)
        self.peak = float(np.abs(finite).max(initial=0))
        if not self.are_scores:
            samples = _without_outliers(samples)
        self.centre = _mean(samples)
        fallback = float(finite.std()) if finite.size else 0.0
        fallback = fallback if fallback > EPSILON * self.peak else self.peak or 1.0
        axes = [axis for axis, size in enumerate(self.centre.shape) if size > 1 and axis not in pooled]
        moments = _Moments(samples, self.centre)
        self.channels = [moments.channels(axis, fallback) for axis in axes or [self.centre.ndim - 1]]

    @property
    def has_negligible_channels(self) -> bool:
        """Some vary so little, beside the largest numbers, that they may be nothing but rounding."""
        return any(each.scale.min() < 1e-5 * self.peak for each in self.channels)

    def errors(self, difference: Array, want: Array, masked: Array | None, over_rows: OverRows) -> Array:
        """The error by each of several criteria. At masks `want` is zero."""
        wrong, moved = np.square(difference), want - self.centre.astype(want.dtype)
        np.square(moved, out=moved)
        live = np.broadcast_to(np.True_, want.shape) if masked is None else ~masked
        if masked is not None:
            moved[masked] = 0
        terms = [term for each in self.channels for term in _by_channel(each, wrong, moved, live, over_rows)]
        return np.sqrt([*terms, *self._by_position(wrong, moved), self._by_own_size(wrong, want)])

    def _by_position(self, wrong: Array, moved: Array) -> list[float]:
        """Each token or pixel by its own deviation, so that a loud one hides no others; and the worst one."""
        last = self.channels[-1]
        width = len(last.scale) if last.axis else 1
        if width > 1:
            floor = last.scale.min() ** 2
            weights = (floor / last.scale**2 / width).astype(wrong.dtype)
            wrong, moved = (np.moveaxis(each, last.axis, -1) @ weights for each in (wrong, moved))
        else:
            floor = last.scale[:, None] ** 2
        ratios = wrong.reshape(len(wrong), -1) / np.maximum(moved.reshape(len(moved), -1), floor)
        if ratios.shape[1] < 2:
            return [0.0, 0.0]
        mean = float(ratios.mean(1).max()) if ratios.shape[1] * width >= FEW else 0.0
        return [mean, float(ratios.max()) / SPOT**2 if width >= FEW else 0.0]

    def _by_own_size(self, wrong: Array, want: Array) -> float:
        """A quiet row among loud ones. The fewer numbers it has, the more often it is small by chance."""
        if self.are_scores:
            return 0.0
        rows = want.reshape(len(want), -1)
        size, count = np.einsum("ij,ij->i", rows, rows), np.count_nonzero(rows, axis=1)
        judged = (count > 1) & (size > 0)
        slack = CHANCE ** (-2 / (count[judged] - 1))
        return float((wrong.reshape(rows.shape).sum(1)[judged] / size[judged] / slack).max(initial=0))


def _by_channel(channels: Channels, wrong: Array, moved: Array, live: Array, over_rows: OverRows) -> list[float]:
    """Squared errors of each group, and of its worst channel.

    Where a row strays further from the centre than is usual, that is its scale.
    """
    axis = channels.axis

    def table(array: Array) -> Array:
        """By row and channel."""
        sums: Array = array.sum(tuple(other for other in range(1, array.ndim) if other != axis))
        return sums[None] if axis == 0 else sums

    wrong, moved = table(wrong) / channels.scale**2, table(moved) / channels.scale**2
    count = np.maximum(table(live), 0.001) if any(live.strides) else np.full(wrong.shape, live.size / wrong.size)
    if wrong.shape[1] != len(channels.scale):  # the output has no fixed axis, so one scale serves all
        wrong, moved, count = (each.sum(1, keepdims=True) for each in (wrong, moved, count))
    alone = wrong / np.maximum(moved, count)
    spots = alone / np.where(count < FEW, 4 * SPOT**2, SPOT**2)
    terms = []
    for group in channels.groups:
        together = wrong[:, group].sum(1) / np.maximum(moved[:, group].sum(1), count[:, group].sum(1))
        if count[:, group].sum(1).max() < FEW <= count.sum(1).min() / FEW:
            together /= 4  # the worst of a few numbers is twice the average of the many beside them
        terms += [float(over_rows(alone[:, group] if axis == 0 else together)), float(spots[:, group].max())]
    return terms


class _Moments:
    """Sums over the samples, for each position."""

    def __init__(self, samples: Array, centre: Array) -> None:
        live = np.isfinite(samples)
        squares = np.square(np.where(live, samples - centre, 0))
        self.unit = float(squares.max(initial=0)) or 1.0
        squares /= self.unit
        self.centre, self.count = centre, live.sum(0)
        self.second, self.fourth = squares.sum(0), np.square(squares).sum(0)
        self.outside = ((samples < 0) | (samples > 1)).sum(0)

    def channels(self, axis: int, fallback: float) -> Channels:
        def total(array: Array) -> Array:
            sums: Array = array.sum(tuple(other for other in range(array.ndim) if other != axis), np.float64)
            return sums

        count, freedom = np.maximum(total(self.count), 1), np.maximum(total(np.maximum(self.count - 1, 0)), 1)
        second = total(self.second)
        spread = np.sqrt(second / freedom * self.unit)
        level = np.sqrt(total(np.square(self.centre) * self.count) / count)
        varies = spread > EPSILON * level
        # A channel that moved in only a few samples has shown little of its scale.
        moving = second**2 / np.maximum(total(self.fourth), 1e-300)
        evidence = np.clip(1.5 * moving * freedom / count, 1, freedom)
        slack = np.maximum((len(spread) / CHANCE) ** (1 / evidence), ALIKE)
        # Scores that are mostly near 0 or 1 share a unit, however rare a class is.
        mean = total(self.centre * self.count) / count
        scores = varies & (total(self.outside) == 0) & (spread >= np.minimum(mean, 1 - mean))
        if scores.any():
            spread[scores] = np.maximum(spread[scores], np.sqrt(np.mean(np.square(spread[scores]))))
            slack[scores] = ALIKE_SCORES

        scale, groups, typicals = spread.copy(), [], []
        left = np.flatnonzero(varies)
        while left.size:
            typicals.append(np.sort(spread[left])[left.size // 2])
            ratio = spread[left] / typicals[-1]
            joins = (ratio * slack[left] >= 1) & ((ratio <= slack[left]) | scores[left])
            groups.append(left[joins])
            scale[groups[-1]] = np.maximum(spread[groups[-1]], typicals[-1])
            left = left[~joins]
        if not varies.all():
            groups.append(np.flatnonzero(~varies))
            scale[~varies] = np.clip(level[~varies], min(typicals), max(typicals)) if typicals else fallback
        return Channels(axis, scale, groups)


def _mean(samples: Array) -> Array:
    live = np.isfinite(samples)
    mean: Array = np.where(live, samples, 0).sum(0) / np.maximum(live.sum(0), 1)
    return mean


def _without_outliers(samples: Array) -> Array:
    """One wild sample would otherwise set the scale for all."""
    if len(samples) < FEW:
        return samples
    middle = np.sort(samples, 0)
    middle = np.take_along_axis(middle, np.isfinite(middle).sum(0, keepdims=True) // 2, 0)  # NaN sorts last
    energy = np.nansum(np.square(samples - middle).reshape(len(samples), -1), axis=1)
    usual = np.quantile(energy, 0.75)
    kept: Array = samples[energy <= OUTLYING**2 * usual] if usual else samples
    return kept
