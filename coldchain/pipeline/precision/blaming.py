"""Share a model's error among its layers, in a bounded number of runs.

The rounding errors of different layers are nearly independent, so their squares add up. One run with half of a group
disturbed therefore weighs both halves.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Harm = Callable[[Sequence[str]], float]
"""The square of the share of the budget that is used when only the named layers are disturbed."""

SATURATED = 100.0  # harm this large no longer adds up
MOST = 1e6
SURE = 0.6  # a half with more of the harm leaves too little of it to find by subtraction


@dataclass(frozen=True)
class _Group:
    names: Sequence[str]
    harm: float


def blame(errors: Mapping[str, float], sizes: Mapping[str, int], harm_of: Harm, runs: int) -> dict[str, float]:
    """Each layer's harm. Within a group that was never split, it follows the layers' own rounding `errors`."""

    def measured(names: Sequence[str]) -> _Group:
        nonlocal runs
        runs -= 1
        return _Group(names, min(harm_of(names), MOST))

    def worth_splitting(group: _Group) -> float:
        """Where the harm is, or where many bytes go to layers that may have nothing in common."""
        are_alike = len(set(map(_role, group.names))) == 1
        bytes_share = sum(sizes[name] for name in group.names) / (sum(sizes.values()) or 1)
        return group.harm / (sum(each.harm for each in groups) or 1) + (0.1 if are_alike else 0.6) * bytes_share

    first_seen = {role: at for at, role in enumerate(dict.fromkeys(map(_role, errors)))}
    groups = [measured(sorted(errors, key=lambda name: first_seen[_role(name)]))]
    while runs > 0 and (divisible := [group for group in groups if len(group.names) > 1]):
        whole = max(divisible, key=worth_splitting)
        # The half that is expected to do less harm is run, as the larger part is the safer one to subtract.
        lesser, greater = sorted(_halves(whole.names), key=lambda half: sum(errors[name] ** 2 for name in half))
        first = measured(lesser)
        adds_up = first.harm < SURE * whole.harm and (whole.harm < SATURATED or first.harm < whole.harm / 10)
        groups.remove(whole)
        groups += [first, _Group(greater, whole.harm - first.harm) if adds_up else measured(greater)]
    harms = {}
    for group in groups:
        total = sum(errors[name] ** 2 for name in group.names)
        for name in group.names:
            harms[name] = group.harm * (errors[name] ** 2 / total if total else 1 / len(group.names))
    return harms


def _role(name: str) -> str:
    """Layers whose names differ only in their first number do the same job in different blocks."""
    return re.sub(r"\d+", "", name, count=1)


def _halves(names: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    between_roles = [at for at in range(1, len(names)) if _role(names[at]) != _role(names[at - 1])]
    cut = min(between_roles or [len(names) // 2], key=lambda at: abs(at - len(names) / 2))
    return names[:cut], names[cut:]
