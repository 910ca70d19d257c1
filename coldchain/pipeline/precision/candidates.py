"""Write candidates for one target, and try them in its runtime."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from coldchain.core import progress
from coldchain.core.records import Artifact, Choices, Optimized, Trial, digest_of
from coldchain.pipeline import stages
from coldchain.pipeline.precision import measuring, probing
from coldchain.quantization import statistics
from coldchain.quantization.plan import COMPENSATED, Plan, Width
from coldchain.store.home import scratch
from coldchain.validation.comparing import summaries
from coldchain.validation.observing import Observation
from coldchain.validation.standard import Case
from coldchain.validation.trials import TargetTester
from coldchain.workers.admission import needed_for
from coldchain.workers.pool import beside

# Work is counted in weights times rows, not in seconds, so that every machine makes the same choices.
TRIAL_WORK = 4e10
PROBE_WORK = 1.5e11
LARGE = 20_000_000  # bytes of weights, from which a trial costs more than starting a process
WORST = 1e3  # stands for a NaN or a failure, so that the search can still do sums
FEWEST_ROWS = 64  # reading the weights costs about as much as applying them this often
IMAGE_ROWS = 256  # about how often a model of floats applies each weight
FEWEST_CASES, MOST_CASES = 2, 32
FEWEST_RUNS, MOST_RUNS = 12, 48
NEARLY_ALL = 0.7  # of the examples, in a runtime that takes long to load a model
EASY = 0.5  # of the worst error: such an example will not decide a trial
MOST_PROCESSES = 8

T = TypeVar("T")


class Candidates:
    def __init__(self, tester: TargetTester, optimized: Optimized, workspace: Path) -> None:
        self.tester, self.workspace = tester, workspace
        self._model = optimized, tester.target
        self.trials: list[Trial] = []
        self.notes: list[str] = []
        self.is_large = tester.traced.weight_bytes > LARGE
        self.calibration = [each for each in tester.traced.examples if each.origin == "given" and not each.held_out]
        self._written: dict[str, Artifact] = {}
        self._rounded: set[tuple[str, int]] = set()
        self._uses: dict[str, float] = {}
        self._sample = [case for case in tester.cases if case.example.origin != "probe"]
        self._judged_cases = len(self._sample)
        self._bias = 1.0  # of the sample, against all examples

    def written(self, choices: Choices) -> Artifact:
        if (key := digest_of(choices)) not in self._written:
            self._written[key] = self._call(stages.written, choices, self._plan(choices).workspace)
        return self._written[key]

    def judged(self, choices: Choices) -> Observation:
        """On every example, as validation will see it. Later trials use the examples that were hardest here."""
        tester, artifact = self.tester, self.written(choices)
        seen = tester.judge(artifact.files, tester.runtimes[0], "verdict before trials")
        self._note(choices, artifact.size, seen)
        if seen.ran:
            hardest = seen.hardest(tester.budget)[: self._affordable(TRIAL_WORK, FEWEST_CASES, MOST_CASES)]
            if self.is_large:
                shares = [tester.budget.used_by(summaries([score])) for score in hardest]
                del hardest[max(FEWEST_CASES, sum(share >= EASY * max(shares) for share in shares)) :]
            self._sample = [tester.cases[score.example - 1] for score in hardest]
            on_sample, on_all = tester.budget.used_by(summaries(hardest)), seen.uses(tester.budget)
            self._bias = on_sample / on_all if 0 < on_all < math.inf and on_sample else 1.0
        self._uses[digest_of(choices)] = seen.uses(tester.budget)
        return seen

    def passes(self, choices: Choices) -> bool:
        seen = self.judged(choices)
        return seen.uses(self.tester.budget) <= 1 and not seen.dead_outputs

    def uses(self, choices: Choices) -> float:
        """About what share of the budget a candidate uses, from a sample of the examples."""
        key = digest_of(choices)
        enough = self._judged_cases * (NEARLY_ALL if self.tester.format.is_slow else 1)
        if key not in self._uses and self.is_large and len(self._sample) >= enough:
            self.judged(choices)  # about the same calls, and a candidate that passes is not run again
        if key not in self._uses:
            progress.say(f"{choices.mode}: trial {len(self.trials)}, {len(choices.bits)} layers with more bits")
            with scratch() as folder:
                self._write(choices, folder)
                size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
                seen = self.tester.try_out(folder, self._sample)
            self._note(choices, size, seen)
            self._uses[key] = seen.uses(self.tester.budget) / self._bias
        return min(self._uses[key], WORST)

    def widths(self, choices: Choices, bits: Sequence[int]) -> dict[str, list[Width]]:
        progress.say(f"{choices.mode}: weighing the layers")
        return self._call(stages.survey, self._plan(choices), bits)

    def probed(self, errors: Mapping[str, float], sizes: Mapping[str, int]) -> dict[str, float] | None:
        """Each layer's harm when it has these errors, from one float model. None if that does not run."""
        tester, cases = self.tester, self._probe_cases()
        runs = min(max(int(PROBE_WORK / self._work() / len(cases)), FEWEST_RUNS), MOST_RUNS)
        job = (*self._model, tester.runtimes[0], tester.standard, cases, dict(errors), dict(sizes), runs)
        return tester.in_trial_worker(probing.blamed, job)

    def harm_of(self, choices: Choices) -> float:
        """As the probe measures it, but of real files."""
        with scratch() as folder:
            self._write(choices, folder)
            seen = self.tester.try_out(folder, self._probe_cases())
        return probing.harm(seen.scores, self.tester.budget) if seen.ran else math.inf

    def _probe_cases(self) -> list[Case]:
        """Held-out examples have no say in which layers get more bits."""
        tuned = [case for case in self._sample if not case.example.held_out]
        tuned = tuned or [case for case in self.tester.cases if not case.example.held_out]
        return tuned[: self._affordable(PROBE_WORK / MOST_RUNS, 1, MOST_CASES // 2)]

    def _affordable(self, work: float, fewest: int, most: int) -> int:
        return min(max(int(work / self._work()), fewest), most)

    def _work(self) -> float:
        """Of one call."""
        traced, example = self.tester.traced, self._sample[0].example
        reads_ids = any(spec.dtype.startswith("int") for spec in traced.signatures[example.entry].inputs.values())
        numbers = example.inputs.size / 4
        numbers = max(numbers, FEWEST_ROWS)
        return max(1, traced.weight_bytes / 4) * min(
            numbers, 8 * IMAGE_ROWS if reads_ids and numbers < 1e4 else IMAGE_ROWS
        )

    def _plan(self, choices: Choices) -> Plan:
        """Each effort has its own statistics, so a candidate's bytes do not depend on what was tried before it."""
        workspace = self.workspace / str(choices.effort)
        plan = Plan(**choices.model_dump(), workspace=workspace)
        if not workspace.exists():
            workspace.mkdir()
            self.tester.close()  # every weight will change
            if choices.effort:
                self._calibrate(workspace, choices.effort)
        kind = choices.mode, choices.thrift
        if self.is_large and choices.effort == COMPENSATED and kind not in self._rounded:
            self._rounded.add(kind)
            self._round_on_every_core(plan)
        return plan

    def _calibrate(self, workspace: Path, effort: int) -> None:
        tester, examples = self.tester, self.calibration
        if effort == COMPENSATED and not any(each.held_out for each in tester.traced.examples):
            examples = examples[:-1] or examples  # compensation flatters the examples that it was fitted to
        if examples != self.calibration or not statistics.reuse(self.workspace / str(effort - 1), workspace):
            self._call(measuring.calibrate, tester.runtimes[0], examples, workspace, effort)

    def _round_on_every_core(self, plan: Plan) -> None:
        """In processes, since much of compensating is Python's own loops. The writes find the results."""
        room = self.tester.pool.available_memory() // needed_for(self.tester.traced.weight_bytes)
        count = min(os.cpu_count() or 1, room, MOST_PROCESSES)
        shares = [plan.model_copy(update={"share": (at, count)}) for at in range(count if count > 1 else 0)]
        for future in [beside(partial(self._call, stages.survey, share, ())) for share in shares]:
            future.result()

    def _write(self, choices: Choices, folder: Path) -> None:
        self._call(stages.write, self._plan(choices), folder)

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        return self.tester.pool.call(self.tester.files_worker, function, *self._model, *arguments)

    def _note(self, choices: Choices, size: int, seen: Observation) -> None:
        kl = max((output.kl for output in seen.outputs() if output.kl is not None), default=None)
        trial = Trial(
            mode=choices.mode,
            kept=len(choices.bits),
            size=size,
            error=seen.error(),
            kl=kl,
            effort=choices.effort,
            relaxed=len(choices.relaxed),
        )
        same = trial.model_dump(exclude={"error", "kl"})
        self.trials = [each for each in self.trials if each.model_dump(exclude={"error", "kl"}) != same] + [trial]
