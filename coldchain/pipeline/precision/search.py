"""Give each layer the bits that it needs.

A model that misses its budget gets, in this order: dearer rounding, float activations where those cost no bytes, and
more bits for the layers where a byte removes most error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from coldchain.core.records import Artifact, Choices, Estimate
from coldchain.pipeline.precision import allocating, probing
from coldchain.pipeline.precision.allocating import Allocation, Option
from coldchain.pipeline.precision.blaming import blame
from coldchain.pipeline.precision.candidates import Candidates
from coldchain.pipeline.precision.walking import walk
from coldchain.quantization.plan import BALANCED, COMPENSATED, Width

HEADROOM = 0.9  # of the budget, left for inputs that the search has not seen
BETTER = 0.97  # a step that costs run time has to leave less than this of the error
WIDE_MISS = 1.3
HOPELESS = 5  # times the budget: no rounding of weights mends that in a model of integers
NEXT_TO_NOTHING = 0.025  # of the size
FEW_BYTES = 0.05  # of the size: more bits for that little beat float activations, which are slow
EXPLAINED = 0.6  # of the harm on the hardest example, by a probe that averages over several
UNEXPLAINED = 0.15  # with less than this of the harm, the probe has missed the cause
FILE_RUNS = 12
LEAST_WEIGHT_ERROR = 0.45  # of the budget: no bytes are spent to go lower
ROUNDS = 3
CURVE_POINTS = 24


@dataclass(frozen=True)
class Weighed:
    """What each layer costs and does at each width, from the mode's own upwards."""

    options: dict[str, list[Option]]

    @property
    def harm(self) -> float:
        return sum(own[0].harm for own in self.options.values())

    def by_harm_per_byte(self) -> list[str]:
        return sorted(self.options, key=lambda name: -self.options[name][0].harm / max(1, self.options[name][0].size))


class Search:
    def __init__(self, candidates: Candidates) -> None:
        self.candidates, self.tester = candidates, candidates.tester
        self.modes = self.tester.format.usable_modes(self.tester.target)
        self.aim = self.tester.budget.aim
        self._sensitivities: dict[str, float] = {}  # harm for a squared error of 1

    def first(self, mode: str) -> Choices:
        """The cheapest rounding that is worth trying."""
        if not self.candidates.calibration or self.modes[mode] > 8:
            return Choices(mode=mode)
        return Choices(
            mode=mode, effort=COMPENSATED if self.modes[mode] < 8 else int(mode in self.tester.format.calibrated_modes)
        )

    def within_budget(self, mode: str) -> Artifact:
        """The smallest model found in this mode that meets the budget, or else one that shows why none does."""
        candidates, base = self.candidates, self.first(mode)
        if (wish := self.tester.format.integer_only(self.tester.target)) != "no" and base.effort:
            whole = Choices(mode=mode, effort=BALANCED, integer_only=True)
            if wish == "required" or (not self._suffices(whole) and candidates.uses(whole) < HOPELESS):
                others = [whole.model_copy(update={"effort": COMPENSATED, "clips": clips}) for clips in (False, True)]
                whole = min(whole, *others, key=self._shortfall)
            if wish == "required" or self._suffices(whole):
                return candidates.written(whole)
            candidates.notes.append(
                f"In integers alone it would take {candidates.uses(whole) / self.aim:.0%} of its budget."
            )
        seen = candidates.judged(base)
        if not seen.ran or seen.source_fault or not candidates.written(base).layers:
            return candidates.written(base)
        # Headroom is worth dearer rounding, but no bytes.
        passing = base if self._suffices(base) else None
        for effort in self._dearer_efforts(base):
            if passing and candidates.uses(passing) <= HEADROOM * self.aim:
                break
            dearer = base.model_copy(update={"effort": effort})
            if candidates.uses(dearer) < BETTER * candidates.uses(base):
                base = dearer
                passing = base if candidates.uses(base) <= self.aim and self._suffices(base) else passing
        if passing:
            return candidates.written(passing)
        return self.mixed(base) if self.tester.target.mixed_precision else candidates.written(base)

    def _suffices(self, choices: Choices) -> bool:
        return self.candidates.passes(choices) and self.candidates.uses(choices) <= self.aim

    def _shortfall(self, choices: Choices) -> tuple[float, float]:
        """Of those that are within the budget, the best is the one with the least typical error."""
        seen, budget = self.candidates.judged(choices), self.tester.budget
        return max(seen.uses(budget), self.aim), probing.harm(seen.scores, budget) if seen.ran else math.inf

    def _reaches(self, choices: Choices, goal: float) -> bool:
        """As `_suffices`, but a sample of the examples may spare the others."""
        return self.candidates.uses(choices) <= goal and self.candidates.passes(choices)

    def _relaxations(self, base: Choices) -> Sequence[int]:
        return self.tester.format.relaxations(self.tester.target, base.mode)

    def _dearer_efforts(self, base: Choices) -> Sequence[int]:
        """Balancing alone seldom mends a wide miss, so a large model is spared that trial."""
        if not self.candidates.calibration or self.modes[base.mode] > 8:
            return ()
        skips = self.candidates.is_large and self.candidates.uses(base) > WIDE_MISS
        return range(max(base.effort + 1, COMPENSATED if skips else BALANCED), COMPENSATED + 1)

    def mixed(self, base: Choices, most_bytes: float = math.inf) -> Artifact:
        """`base` misses the budget. Candidates over `most_bytes` are of no use."""
        candidates, widths = self.candidates, self.widths(base)
        floor, goal = 0.0, HEADROOM
        if getattr(self.tester.target, "integer_io", False):
            floor = candidates.uses(_finest(base, widths))
            goal = min(max(HEADROOM * self.aim, math.hypot(floor, LEAST_WEIGHT_ERROR)), 0.99)
            if self._reaches(base, goal):
                return candidates.written(base)
            if floor >= goal:
                candidates.notes.append(
                    f"Rounding the inputs and outputs to int8 takes {floor:.0%} of the budget by itself, so more bits "
                    "for the weights would not help."
                )
                return candidates.written(base)
        weighed = self.weighed(base, widths, floor)
        size = sum(own[0].size for own in weighed.options.values())
        curve = allocating.curve(weighed.options, most_bytes - size)
        if not curve:
            return candidates.written(base)
        allowed = weighed.harm * (goal**2 - floor**2) / max(candidates.uses(base) ** 2 - floor**2, 1e-12)
        enough = next((each for each in curve if each.harm <= allowed), None)
        if enough is None and math.isfinite(most_bytes):
            return candidates.written(base)
        found, rest = None, curve
        if (enough is None or enough.added > FEW_BYTES * size) and self._relaxations(base):
            # A small layer can do great harm, so those that cost next to nothing get their bits first.
            rest = curve[sum(each.added <= NEXT_TO_NOTHING * size for each in curve) - 1 :]
            base = base.model_copy(update={"bits": rest[0].bits})
            base, found = (base, base) if self._reaches(base, goal) else self._relaxed(base, weighed, goal)
        if not found:
            path = [base.model_copy(update={"bits": each.bits}) for each in rest]
            costs = [size + each.added for each in rest]
            found = self._first_passing(path, [each.harm for each in rest], costs, goal, floor)
        base = base.model_copy(update={"bits": {}})
        # Nobody asked for the default budget, so under it a model with no layer left in the mode beats a refusal.
        if found and found.bits.keys() >= widths.keys() and not self.tester.budget.is_default:
            found = None
        return self.described(found or base, weighed, curve)

    def widths(self, base: Choices) -> dict[str, list[Width]]:
        """From the mode's own width to 16 bits, or to float32 for a layer that has nothing between."""
        allowed = {bits for bits in self.modes.values() if bits <= 16}
        widths = {}
        for name, own in self.candidates.widths(base, [*allowed, 32]).items():
            # Weights that were trained on a grid round exactly, yet their activations do not.
            first = own[0].model_copy(update={"error": max(own[0].error, 2.0 ** -own[0].bits)})
            narrow = [first, *(each for each in own[1:] if each.bits in allowed)]
            needs_float32 = not narrow[1:] or narrow[-1].bits < 16
            widths[name] = [*narrow, own[-1]] if needs_float32 and 32 in self.modes.values() else narrow
        return widths

    def weighed(
        self, base: Choices, widths: dict[str, list[Width]], floor: float = 0.0, is_tried: bool = True
    ) -> Weighed:
        if not widths.keys() <= self._sensitivities.keys():
            self._sensitivities = self._measured(base, widths, floor, is_tried)
        return Weighed(
            {
                name: [Option(each.bits, each.size, self._sensitivities[name] * each.error**2) for each in own]
                for name, own in widths.items()
            }
        )

    def described(self, choices: Choices, weighed: Weighed, curve: Sequence[Allocation]) -> Artifact:
        """With each layer's share of the error, and the curve that the search went by, both in units of error."""
        artifact, error = self.candidates.written(choices), self.candidates.judged(choices).error()
        here = next((each for each in curve if each.bits == choices.bits), None)
        if here is None or not here.harm or not math.isfinite(error):
            return artifact
        unit, harms = error / math.sqrt(here.harm), {name: own[0].harm for name, own in weighed.options.items()}
        layers = [
            layer.model_copy(update={"error": unit * math.sqrt(harms[layer.name]), "measured": True})
            for layer in artifact.layers
            if layer.name in harms
        ]
        spread = (curve[-1].added * (at / CURVE_POINTS) ** 2 for at in range(CURVE_POINTS + 1))
        shown = {each.added: each for added in spread for each in [next(one for one in curve if one.added >= added)]}
        estimates = [
            Estimate(size=artifact.size + added - here.added, error=unit * math.sqrt(each.harm))
            for added, each in sorted((shown | {here.added: here}).items())
        ]
        return artifact.model_copy(update={"layers": layers, "curve": estimates})

    def _measured(
        self, base: Choices, widths: dict[str, list[Width]], floor: float, is_tried: bool
    ) -> dict[str, float]:
        """From the probe. Where that cannot see what goes wrong, as when large weights cancel, from real files."""
        candidates = self.candidates
        errors = {name: own[0].error for name, own in widths.items()}
        sizes = {name: own[0].size for name, own in widths.items()}
        if len(errors) == 1:
            return dict.fromkeys(errors, 1.0)
        # Errors of 4 bits are turned down, to where a model's response to them is still linear.
        gain = 0.25 if self.modes[base.mode] < 8 else 1.0
        harms = candidates.probed({name: gain * error for name, error in errors.items()}, sizes)
        seen = min(candidates.uses(base), 10) ** 2 - floor**2 if is_tried else 0
        if harms is None or sum(harms.values()) < UNEXPLAINED * gain**2 * seen or not any(harms.values()):
            finest = _finest(base, widths)
            least = candidates.harm_of(finest) if floor else 0

            def harm_of(names: Sequence[str]) -> float:
                bits = {name: each for name, each in finest.bits.items() if name not in names}
                return max(0, candidates.harm_of(base.model_copy(update={"bits": bits})) - least)

            harms = blame(errors, sizes, harm_of, FILE_RUNS)
        elif (unseen := min(EXPLAINED * gain**2 * seen - sum(harms.values()), gain**2)) > 0:
            # Errors are larger on inputs that the rounding was not fitted to, and any layer may be the cause.
            harms = {name: harm + unseen / len(harms) for name, harm in harms.items()}
        # No layer is taken for harmless: one example cannot show that.
        least = 1e-3 * min(sum(harms.values()) or 1, 1) / sum(error**2 for error in errors.values())
        return {name: max(harms[name] / error**2, least) for name, error in errors.items()}

    def _relaxed(self, base: Choices, weighed: Weighed, goal: float) -> tuple[Choices, Choices | None]:
        """A better base to add bits to, or the model that needs none. Only the layers that gain most slow down."""
        candidates, ranked = self.candidates, [name for name in weighed.by_harm_per_byte() if name not in base.bits]
        for level in self._relaxations(base):
            path = [
                base.model_copy(update={"relaxed": base.relaxed | dict.fromkeys(ranked[:count], level)})
                for count in range(len(ranked) + 1)
            ]
            if (least := candidates.uses(path[-1])) <= goal:
                harms = [sum(weighed.options[name][0].harm for name in ranked[at:]) for at in range(len(path))]
                costs = [sum(weighed.options[name][0].size for name in ranked[:at]) for at in range(len(path))]
                # The cost is time alone, and a few layers' worth of that is not worth another trial.
                if found := self._first_passing(path, harms, [cost + 10 * costs[-1] for cost in costs], goal, least):
                    return base, found
            if least < 0.85 * candidates.uses(base):
                base = path[-1]
        return base, None

    def _first_passing(
        self, path: Sequence[Choices], harms: Sequence[float], costs: Sequence[float], goal: float, floor: float
    ) -> Choices | None:
        """Trials on a sample of the examples propose a candidate, and all of them have to confirm it."""
        candidates, at = self.candidates, 0
        for _ in range(ROUNDS):
            at = walk(harms, costs, lambda at: candidates.uses(path[at]), (at, candidates.uses(path[at])), goal, floor)
            if candidates.passes(path[at]):
                return path[at]
            if at == len(path) - 1:
                return None
        return path[-1] if candidates.passes(path[-1]) else None


def _finest(base: Choices, widths: dict[str, list[Width]]) -> Choices:
    return base.model_copy(update={"bits": {name: own[-1].bits for name, own in widths.items() if own[1:]}})
