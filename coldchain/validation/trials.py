"""Run one target's files in workers whose memory is capped."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from coldchain.core.records import Example, Files, Meaning, Reference, Traced, digest_of
from coldchain.store import blobs
from coldchain.store.rollouts import first_rollout
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS
from coldchain.validation.budget import budget_of
from coldchain.validation.comparing import summaries
from coldchain.validation.observing import Observation, Purpose, observe
from coldchain.validation.standard import Case, Standard, cases_of
from coldchain.workers.pool import WorkerPool, deadline
from coldchain.workers.worker import MemoryCapError

T = TypeVar("T")

SEEDS = (1, -1, 2, -2)  # of nudges, in opposite pairs so that a near tie tips both ways
MOST_NUDGED = 16  # examples
RUNTIME_ALLOWANCE = 1_000_000_000
"""What a worker may use beyond `max_memory`: the runtime itself, and room to say by how much a model is over."""


class TargetTester:
    """A target, the examples that it is judged on, and what has been seen of it in this run."""

    def __init__(
        self,
        pool: WorkerPool,
        target: Target,
        traced: Traced,
        reference: Reference,
        tensorflow_worker: str,
        meanings: Mapping[str, Meaning],
        run_source: Callable[[list[Example]], Reference] | None = None,
    ) -> None:
        self.pool = pool
        self.target = target
        self.format = FORMATS[target.format]
        self.traced = traced
        self.files_worker = self.format.files_worker(target, tensorflow_worker)
        self.budget = budget_of(target)
        self.cases = cases_of(traced, reference)
        self._meanings = _state_as_values(traced) | dict(meanings)
        self.identity = digest_of(self.standard, self.budget)  # what nudging adds later follows from these
        self._run_source = run_source
        self.runtimes = self.format.runtimes(target, traced)
        self._trial_worker = f"trials {self.format.name}"
        self._observed: dict[str, Observation] = {}
        # A trial that did not run, perhaps for lack of memory, misleads the search, so its result is not kept.
        self.all_ran = True

    @property
    def standard(self) -> Standard:
        return Standard(cases=self.cases, meanings=self._meanings, needs_kl=self.target.max_kl is not None)

    def judge(self, files: Files, runtime: str, purpose: Purpose = "verdict") -> Observation:
        """As `observe`. Where rounding could explain a miss, the source is first asked what rounding does to it."""
        seen = self.observe(files, runtime, purpose)
        may_be_rounding = (self.budget.is_exact or seen.has_negligible_channels) and not seen.source_fault
        if not (may_be_rounding and self._run_source and math.isfinite(seen.error())) or seen.uses(self.budget) <= 1:
            return seen
        missed = [score for score in seen.hardest(self.budget) if self.budget.used_by(summaries([score])) > 1]
        cases = [self.cases[score.example - 1] for score in missed[:MOST_NUDGED]]
        if not (cases := [case for case in cases if not case.nudged]):
            return seen
        examples = [case.example.model_copy(update={"nudge": seed}) for case in cases for seed in SEEDS]
        answers = iter(self._run_source(examples).outputs)
        nudged = {case.number: case.model_copy(update={"nudged": list(islice(answers, len(SEEDS)))}) for case in cases}
        self.cases = [nudged.get(case.number, case) for case in self.cases]
        self._observed.clear()
        return self.observe(files, runtime, purpose)

    def observe(self, files: Files, runtime: str, purpose: Purpose = "verdict") -> Observation:
        """On every example, in a fresh process. Bytes that quantize has just tried are not run again."""
        key = digest_of(files, runtime)
        if key not in self._observed:
            with blobs.checkout(files) as folder:
                self._observed[key] = self._run(folder, runtime, self._cases_for(runtime), purpose)
        return self._observed[key]

    def try_out(self, folder: Path, cases: Sequence[Case]) -> Observation:
        """Only the error, so one worker can serve trial after trial."""
        return self._run(folder, self.runtimes[0], cases, "trial")

    def in_trial_worker(self, function: Callable[..., T], arguments: tuple[object, ...]) -> T | None:
        """None if it needs more memory than there is."""
        with self.pool.borrow(self._trial_worker) as worker:
            try:
                return worker.call(function, arguments, deadline.get(), worker.default_memory_cap())
            except MemoryCapError:
                self.all_ran = False
                return None

    def close(self) -> None:
        """Ends the worker of the trials so far, and the runtime that it has kept."""
        self.pool.rest(self._trial_worker, in_a_batch_too=True)

    def _cases_for(self, runtime: str) -> list[Case]:
        """The first of each entry point, since a call with `state` needs those before it."""
        if (most := self.format.most_examples(runtime, self.traced)) is None:
            return self.cases
        by_entry = ([case for case in self.cases if case.example.entry == entry] for entry in self.traced.signatures)
        return sorted((case for cases in by_entry for case in cases[:most]), key=lambda case: case.number)

    def _run(self, folder: Path, runtime: str, cases: Sequence[Case], purpose: Purpose) -> Observation:
        job = self.format.name, runtime, folder, self.standard, cases, purpose
        fresh = None if purpose == "trial" else self.format.runtime_module
        kind = fresh or ("plain" if purpose == "verdict" else self._trial_worker)
        with self.pool.borrow(kind, use_up=bool(fresh)) as worker:
            cap = worker.default_memory_cap()
            if self.target.max_memory:
                cap = min(cap, self.target.max_memory + RUNTIME_ALLOWANCE)
            try:
                seen = worker.call(observe, job, deadline.get(), cap)
            except MemoryCapError:
                seen = Observation(runtime=runtime, stopped_at_memory=cap)
        self.all_ran &= seen.ran
        return seen


def _state_as_values(traced: Traced) -> dict[str, Meaning]:
    """A state may look like logits, but nobody takes its softmax."""
    fed = rollout.state.values() if (rollout := first_rollout(traced.examples)) else ()
    outputs = {name: spec.dtype for each in traced.signatures.values() for name, spec in each.outputs.items()}
    return {name: "values" for name in fed if "float" in outputs[name]}
