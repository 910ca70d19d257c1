"""Find few layers to keep at higher precision, in a bounded number of trials.

Rounding errors of different layers are nearly independent, so their squares add up. That lets one trial
weigh two groups of layers: quantize half of a group, and the other half accounts for the rest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coldchain.core.records import Layer

ErrorKeeping = Callable[[tuple[str, ...]], float]
"""The model's error when the named layers are kept at higher precision and the others are quantized."""

SATURATED = 0.5  # errors this large no longer add up
BLAME_TRIALS = 14
CHOICE_TRIALS = 6


@dataclass(frozen=True)
class Group:
    layers: Sequence[Layer]
    squared_error: float

    @property
    def gain_per_byte(self) -> float:
        return self.squared_error / max(1, sum(layer.size for layer in self.layers))


def blame(layers: Sequence[Layer], error_keeping: ErrorKeeping) -> list[Layer]:
    """The layers with their share of the output's error, those most worth keeping first."""
    trials = 0

    def squared_error(quantized: Sequence[Layer]) -> float:
        nonlocal trials
        trials += 1
        names = {layer.name for layer in quantized}
        return min(error_keeping(tuple(layer.name for layer in layers if layer.name not in names)), 10) ** 2

    floor = squared_error([])
    suspects = sorted(layers, key=lambda layer: -(layer.error**2) / max(1, layer.size))
    groups = [Group(suspects, max(0, squared_error(suspects) - floor))]
    while trials < BLAME_TRIALS and (divisible := [group for group in groups if len(group.layers) > 1]):
        worst = max(divisible, key=lambda group: group.squared_error)
        first, second = worst.layers[: len(worst.layers) // 2], worst.layers[len(worst.layers) // 2 :]
        of_first = max(0, squared_error(first) - floor)
        adds_up = worst.squared_error < SATURATED**2 and of_first <= worst.squared_error
        of_second = worst.squared_error - of_first if adds_up else max(0, squared_error(second) - floor)
        groups.remove(worst)
        groups += [Group(first, of_first), Group(second, of_second)]
    return [
        layer.model_copy(update={"error": math.sqrt(group.squared_error / len(group.layers)), "measured": True})
        for group in sorted(groups, key=lambda group: -group.gain_per_byte)
        for layer in group.layers
    ]


def choose(ranked: Sequence[Layer], error_keeping: ErrorKeeping, goal: float) -> tuple[str, ...] | None:
    """The shortest front of the ranking found to meet the goal. At least one layer stays quantized."""
    names = tuple(layer.name for layer in ranked)
    left = [sum(layer.error**2 for layer in ranked[count:]) for count in range(len(ranked))]
    too_few, enough = 0, len(ranked)
    count = next((count for count, squared in enumerate(left) if squared <= goal**2), enough - 1)
    for _ in range(CHOICE_TRIALS):
        if enough - too_few <= 1:
            break
        count = min(max(count, too_few + 1), enough - 1)
        if error_keeping(names[:count]) <= goal:
            enough = count
        else:
            too_few = count
        count = (too_few + enough + 1) // 2
    return names[:enough] if enough < len(ranked) else None
