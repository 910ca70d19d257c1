"""Run one target's files in workers whose memory is capped."""

from collections.abc import Sequence
from pathlib import Path

from coldchain.config.target import Target
from coldchain.records import Files, digest_of
from coldchain.results import Reference, Traced
from coldchain.store import blobs
from coldchain.targets.registry import FORMATS
from coldchain.validation.gates import error_budget
from coldchain.validation.observing import Case, Observation, observe
from coldchain.workers.crew import Crew, deadline
from coldchain.workers.worker import MemoryCapError

RUNTIME_ALLOWANCE = 1_000_000_000
"""What a worker may use beyond `max_memory`: the runtime itself, and room to say by how much a model is over."""


class Proving:
    """A target, the examples that it is judged on, and what has been seen of it in this run."""

    def __init__(
        self, crew: Crew, target: Target, traced: Traced, reference: Reference, tensorflow_worker: str
    ) -> None:
        self.crew = crew
        self.target = target
        self.format = FORMATS[target.format]
        self.traced = traced
        self.files_worker = tensorflow_worker if self.format.writes_with_tensorflow(target) else "plain"
        self.budget = error_budget(target, reference)
        pairs = enumerate(zip(traced.examples, reference.outputs, strict=True), 1)
        self.cases = [Case(number=number, example=example, want=want) for number, (example, want) in pairs]
        self.runtimes = self.format.runtimes(target, traced)
        self._observed: dict[str, Observation] = {}
        # A trial that did not run, perhaps for lack of memory, misleads the search, so its result is not kept.
        self.all_ran = True

    def observe(self, files: Files, runtime: str) -> Observation:
        """On every example, in a fresh process. Bytes that quantize has just tried are not run again."""
        key = digest_of(files, runtime)
        if key not in self._observed:
            with blobs.checkout(files) as folder:
                module = self.format.runtime_module
                self._observed[key] = self._run(folder, runtime, self.cases, module or "plain", fresh=bool(module))
        return self._observed[key]

    def try_out(self, folder: Path, cases: Sequence[Case]) -> float:
        """Only the error, so one worker can serve trial after trial."""
        return self._run(folder, self.runtimes[0], cases, "trials", fresh=False).error()

    def _run(self, folder: Path, runtime: str, cases: Sequence[Case], kind: str, fresh: bool) -> Observation:
        with self.crew.borrow(kind, use_up=fresh) as worker:
            cap = worker.default_memory_cap()
            if self.target.max_memory:
                cap = min(cap, self.target.max_memory + RUNTIME_ALLOWANCE)
            try:
                seen = worker.call(observe, (self.format.name, runtime, folder, cases), deadline.get(), cap)
            except MemoryCapError:
                seen = Observation(runtime=runtime, stopped_at_memory=cap)
        self.all_ran &= seen.ran
        return seen
