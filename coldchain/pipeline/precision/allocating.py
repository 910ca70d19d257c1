"""For each size, the bits of each layer that do least harm: a knapsack with one choice per layer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

STEPS = 2000  # of size


class Option(NamedTuple):
    bits: int
    size: int
    harm: float


class Allocation(NamedTuple):
    bits: dict[str, int]  # of the layers that do not take their first option
    added: int  # bytes, beyond the first options
    harm: float


def curve(options: Mapping[str, Sequence[Option]], most_added: float = np.inf) -> list[Allocation]:
    """From the first options on, each allocation larger and better than the last."""
    costs = {name: [max(0, each.size - own[0].size) for each in own] for name, own in options.items()}
    # Costs are rounded to steps, and fine steps near the start keep small layers from all looking alike.
    whole = min(most_added, sum(map(max, costs.values())))
    found = [each for limit in (whole / 30, whole) for each in _knapsack(options, costs, limit)]
    best: list[Allocation] = []
    for each in sorted(found, key=lambda each: (each.added, each.harm)):
        if each.added <= most_added and (not best or each.harm < best[-1].harm):
            best.append(each)
    return best


def _knapsack(
    options: Mapping[str, Sequence[Option]], costs: Mapping[str, Sequence[int]], limit: float
) -> list[Allocation]:
    count, step = STEPS + len(options), max(1.0, limit / STEPS)
    least, picks = np.zeros(count + 1), []
    steps = {name: np.array([max(round(cost / step), cost > 0) for cost in costs[name]]) for name in options}
    for name, own in options.items():
        harms = np.full((len(own), count + 1), np.inf)
        for row, option, needed in zip(harms, own, steps[name], strict=True):
            row[needed:] = least[: max(0, count + 1 - needed)] + option.harm
        picks.append(harms.argmin(0))
        least = harms.min(0)
    room = np.flatnonzero(np.diff(least, prepend=np.inf) < 0)
    totals, chosen = least[room], {}
    for name, pick in zip(reversed(list(options)), reversed(picks), strict=True):
        chosen[name] = pick[room]
        room = room - steps[name][chosen[name]]
    allocations = []
    for at, harm in enumerate(totals):
        raised = {name: int(chosen[name][at]) for name in options if chosen[name][at]}
        bits = {name: options[name][pick].bits for name, pick in raised.items()}
        allocations.append(Allocation(bits, sum(costs[name][pick] for name, pick in raised.items()), float(harm)))
    return allocations
