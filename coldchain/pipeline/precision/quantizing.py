"""The quantize stage: write a target in its mode, with as much precision as its error budget needs."""

from functools import cache
from pathlib import Path

from coldchain.core import progress
from coldchain.core.records import Artifact, Layer, Optimized, Trial
from coldchain.pipeline import stages
from coldchain.pipeline.precision import search
from coldchain.quantization.plan import Plan
from coldchain.store import blobs
from coldchain.store.home import scratch
from coldchain.validation.budget import Budget
from coldchain.validation.observing import Observation
from coldchain.validation.standard import Case
from coldchain.validation.trials import TargetTester

HEADROOM = 0.85  # of the budget, left for inputs that the search has not seen
UNIT = 0.05  # the search steers by the share of the budget that is used, on the scale of an error
BLAME_EXAMPLES = 3
CHOICE_EXAMPLES = 16


def quantize(tester: TargetTester, optimized: Optimized) -> Artifact:
    with scratch() as workspace:
        quantizer, mode = Quantizer(tester, optimized, workspace), tester.target.quantize
        if mode == "none":
            return quantizer.written("none")
        artifact = quantizer.smallest() if mode == "auto" else quantizer.fitted(mode)
    return artifact.model_copy(update={"trials": quantizer.trials})


class Quantizer:
    def __init__(self, tester: TargetTester, optimized: Optimized, workspace: Path) -> None:
        self.tester = tester
        self.optimized = optimized
        self.workspace = workspace
        self.has_statistics = False
        self.trials: list[Trial] = []
        self.calibration = tuple(
            each for each in tester.traced.examples if each.origin == "given" and not each.held_out
        )
        self.calibrated = set(tester.format.calibrated_modes)

    def smallest(self) -> Artifact:
        """Try modes from the fewest bits up, until none that is left could be smaller than the best so far."""
        format, best = self.tester.format, None
        for mode, bits in sorted(format.modes.items(), key=lambda item: item[1]):
            if bits >= 32 or (mode in format.calibrated_modes and not self.calibration):
                continue
            if best and (not best.kept or best.size <= sum(layer.size for layer in best.layers) * bits / 32):
                break
            artifact = self.fitted(mode)
            if self._acceptable(self._observe(artifact)) and (best is None or artifact.size < best.size):
                best = artifact
        return best or self.written("none")

    def fitted(self, mode: str) -> Artifact:
        """The model in this mode, mixed if that brings it within its budget. Validation has the last word."""
        plain = self.written(mode)
        seen = self._observe(plain)
        self.trials.append(Trial(mode=mode, kept=0, size=plain.size, error=seen.error()))
        if self._acceptable(seen) or not seen.ran or seen.source_fault or not self.tester.target.mixed_precision:
            return plain
        if mode in self.tester.format.improvable_modes and mode not in self.calibrated and self.calibration:
            self.calibrated.add(mode)
            return self.fitted(mode)
        if not plain.layers:
            return plain
        budget = self.tester.budget
        # Held-out examples say how much headroom is needed, but have no say in which layers are kept.
        goal = UNIT * min(1, seen.uses(budget)) * HEADROOM * min(1, _tuned_share(seen, budget))
        cases = self._hardest(seen)

        @cache
        def error_on(count: int, keep: frozenset[str]) -> float:
            return self._trial(mode, tuple(sorted(keep)), cases[:count])

        few, many = min(BLAME_EXAMPLES, len(cases)), min(CHOICE_EXAMPLES, len(cases))
        ranked = search.blame(plain.layers, lambda keep: error_on(few, frozenset(keep)))
        keep = search.choose(ranked, lambda keep: error_on(many, frozenset(keep)), goal)
        if not keep and budget.is_default:  # nobody asked for this budget, so a sound model beats a refusal
            keep = tuple(layer.name for layer in ranked)
            keep = keep if self._acceptable(self._observe(self.written(mode, keep))) else None
        return (self.written(mode, keep) if keep else plain).model_copy(update={"layers": ranked})

    def written(self, mode: str, keep: tuple[str, ...] = ()) -> Artifact:
        with scratch() as folder:
            layers = self._write(mode, keep, folder)
            return Artifact(files=blobs.take_folder(folder), mode=mode, kept=list(keep), layers=layers)

    def _write(self, mode: str, keep: tuple[str, ...], folder: Path) -> list[Layer]:
        tester = self.tester
        plan = Plan(mode=mode, keep=keep, workspace=self.workspace, effort=int(mode in self.calibrated))
        if plan.effort and not self.has_statistics:
            arguments = (self.optimized, tester.target, tester.runtimes[0], self.calibration, self.workspace)
            tester.pool.call(tester.files_worker, stages.calibrate, *arguments)
            self.has_statistics = True
        return tester.pool.call(tester.files_worker, stages.write, self.optimized, tester.target, plan, folder)

    def _trial(self, mode: str, keep: tuple[str, ...], cases: list[Case]) -> float:
        progress.say(f"{mode}: trial {len(self.trials)}, {len(keep)} layers at higher precision")
        with scratch() as folder:
            self._write(mode, keep, folder)
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            seen = self.tester.try_out(folder, cases)
        self.trials.append(Trial(mode=mode, kept=len(keep), size=size, error=seen.error()))
        return UNIT * seen.uses(self.tester.budget)

    def _observe(self, artifact: Artifact) -> Observation:
        return self.tester.judge(artifact.files, self.tester.runtimes[0])

    def _acceptable(self, seen: Observation) -> bool:
        return seen.uses(self.tester.budget) <= 1 and not seen.dead_outputs

    def _hardest(self, seen: Observation) -> list[Case]:
        cases = self.tester.cases
        return [cases[score.example - 1] for score in seen.hardest(self.tester.budget) if not score.held_out]


def _tuned_share(seen: Observation, budget: Budget) -> float:
    """How the error on the search's examples compares with the error on the held-out ones."""
    tuned, held_out = seen.uses(budget, held_out=False), seen.uses(budget, held_out=True)
    return tuned / held_out if 0 < held_out < float("inf") else 1
