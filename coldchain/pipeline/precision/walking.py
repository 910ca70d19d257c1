"""Find the first of a row of ever better candidates that meets a goal, by trying few of them."""

from collections.abc import Callable, Sequence

TRIALS = 5
AIM = 0.95  # of the goal, since a miss costs another trial
CLOSE = 0.9  # of the goal: no earlier candidate would save much
FRUITLESS = 0.95  # of the squared result before it
NEGLIGIBLE = 0.005  # of the cost


def walk(
    harms: Sequence[float],
    costs: Sequence[float],
    try_out: Callable[[int], float],
    start: tuple[int, float],
    goal: float,
    floor: float = 0.0,
) -> int:
    """`harms` predict the square of what `try_out` gives, beyond `floor` and up to a factor that each trial corrects.

    `start` is a candidate that missed, with its result. The last candidate is the answer if no other is found.
    """
    missed, met, misses, overshoots = start[0], len(harms) - 1, 0, 0
    above, below = (harms[missed], start[1] ** 2), (0.0, floor**2)  # a harm, and the squared result that it gave
    for _ in range(TRIALS):
        if met - missed <= 1 or costs[met] - costs[missed + 1] <= NEGLIGIBLE * costs[met]:
            break
        share = AIM**2 * (goal**2 - below[1]) / max(above[1] - below[1], 1e-12)
        allowed = below[0] + share * (above[0] - below[0])
        at = next((at for at in range(missed + 1, met) if harms[at] <= allowed), met - 1)
        # Where the predictions do not hold, halve what is left.
        middle = max(each for each in range(missed, met) if 2 * costs[each] <= costs[missed] + costs[met])
        at = max(at, middle) if misses >= 2 else max(min(at, middle), missed + 1) if overshoots >= 2 else at
        result = try_out(at)
        if result > goal:
            if result**2 > FRUITLESS * above[1]:
                misses += 2
            else:
                misses = 1 if CLOSE * result < goal else misses + 1  # a near miss shows that the predictions hold
            missed, above, overshoots = at, (harms[at], result**2), 0
        elif result >= CLOSE * goal:
            return at
        else:
            met, below, misses, overshoots = at, (harms[at], result**2), 0, overshoots + 1
    return met
