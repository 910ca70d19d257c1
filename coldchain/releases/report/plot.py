"""The layout of the plot of size against error.

x is a percentage and y is in pixels, so the plot fits any width while its text keeps its size.
"""

import math
from dataclasses import dataclass, replace

from coldchain.core.records import Estimate
from coldchain.core.units import error_text, size_text
from coldchain.releases.manifest import Manifest, Target

HEIGHT = 240
LINE_HEIGHT = 16
SMALLEST_ERROR, LARGEST_ERROR = 1e-8, 1e2  # others are drawn on the edge


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    title: str


@dataclass(frozen=True)
class Series:
    name: str
    color: int
    point: Point
    budget_y: float
    trials: list[Point]
    curve: list[Point]
    before: Point | None
    label_y: float


@dataclass(frozen=True)
class Plot:
    height: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    source_x: float | None
    series: list[Series]


def size_against_error(manifest: Manifest, previous: Manifest | None) -> Plot | None:
    """Size is linear from zero and error is logarithmic. None if no target ran."""
    targets = {name: target for name, target in manifest.targets.items() if target.error is not None}
    if not targets:
        return None
    earlier = {name: target for name, target in (previous.targets if previous else {}).items() if name in targets}
    pairs = [(target.size, target.max_error) for target in targets.values() if math.isfinite(target.max_error)]
    pairs += [(each.size, each.error) for each in (*targets.values(), *earlier.values()) if each.error is not None]
    pairs += [(trial.size, trial.error) for target in targets.values() for trial in target.trials]
    pairs += [(each.size, each.error) for target in targets.values() for each in _curve(target)]

    step, widest = _size_axis(max(manifest.source.weight_bytes, *(size for size, _ in pairs), 10))
    exponents = [_exponent(error) for _, error in pairs]
    low, high = math.floor(min(exponents) - 0.2), math.ceil(max(exponents) + 0.1)
    height = max(HEIGHT, LINE_HEIGHT * len(targets))

    def x_of(size: int) -> float:
        return round(100 * size / widest, 2)

    def y_of(exponent: float) -> float:
        return round(height * (high - exponent) / (high - low), 1)

    def point(size: int, error: float | None, what: str) -> Point:
        title = f"{what}: {size_text(size)}, error {error_text(error)}"
        return Point(x_of(size), y_of(_exponent(error or 0)), title)

    series = []
    for name, target in targets.items():
        now, before = point(target.size, target.error, f"{name} ({target.mode})"), earlier.get(name)
        series.append(
            Series(
                name=name,
                color=list(manifest.targets).index(name),
                point=now,
                budget_y=y_of(_exponent(target.max_error)) if math.isfinite(target.max_error) else now.y,
                trials=[
                    point(trial.size, trial.error, f"{name}, {trial.mode} with {trial.kept} layers kept")
                    for trial in target.trials
                    if (trial.size, trial.error) != (target.size, target.error)
                ],
                curve=[point(each.size, each.error, name) for each in _curve(target)],
                before=point(before.size, before.error, f"{name} before") if before and before.measurements else None,
                label_y=now.y,
            )
        )
    return Plot(
        height=height,
        x_ticks=[(x_of(size), size_text(size).replace(".0 ", " ")) for size in range(0, widest, step)],
        y_ticks=[(y_of(power), error_text(10.0**power)) for power in range(low, high + 1)],
        source_x=x_of(manifest.source.weight_bytes) or None,
        series=_with_labels_apart(series, height),
    )


def _curve(target: Target) -> list[Estimate]:
    """Without its far end, which would take most of the plot."""
    return [each for each in target.curve if each.error >= (target.error or 0) / 10]


def _exponent(error: float) -> float:
    return math.log10(max(error, SMALLEST_ERROR) if error < LARGEST_ERROR else LARGEST_ERROR)


def _size_axis(largest: int) -> tuple[int, int]:
    """A round step that gives at most six ticks, and the axis's end."""
    end = math.ceil(largest * 1.08)
    steps = (factor * 10**power for power in range(20) for factor in (1, 2, 5))
    return next(step for step in steps if step * 6 >= end), end


def _with_labels_apart(series: list[Series], height: int) -> list[Series]:
    """Each label gets a line of its own, since how wide it is against the plot depends on the screen."""
    placed: list[Series] = []
    for index, each in enumerate(sorted(series, key=lambda each: each.label_y)):
        below_the_last = placed[-1].label_y + LINE_HEIGHT if placed else 0
        with_room_for_the_rest = height - LINE_HEIGHT * (len(series) - index - 0.5)
        placed.append(replace(each, label_y=min(max(each.label_y, below_the_last), with_room_for_the_rest)))
    return placed
