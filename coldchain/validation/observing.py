"""Load a target in its runtime, call it on every example, and note all that the gates ask about."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from coldchain.core import progress
from coldchain.core.errors import GateError
from coldchain.core.records import OutputError, Record, Timed
from coldchain.store import arrays
from coldchain.store.home import scratch
from coldchain.targets.base import Runtime
from coldchain.targets.registry import FORMATS
from coldchain.validation.budget import Budget
from coldchain.validation.comparing import Comparison, Score, summaries
from coldchain.validation.standard import Case, Standard
from coldchain.validation.timing import TimedModel
from coldchain.workers import system

Purpose = Literal["verdict", "verdict before trials", "trial"]
"""A verdict needs a fresh runtime, and is timed. A trial only asks for the error, and may use the last one."""

_warm: dict[tuple[str, str], Runtime] = {}  # only in a worker for trials, and it ends with that


class Observation(Record):
    runtime: str
    version: str = ""
    failure: str | None = None  # why the model did not load or run
    stopped_at_memory: int | None = None
    scores: list[Score] = []
    dead_outputs: list[str] = []
    source_fault: str | None = None
    has_negligible_channels: bool = False  # which may hold nothing but rounding
    load_seconds: float = 0
    latency_seconds: float = 0
    memory: int = 0
    is_arena: bool = False  # `memory` is all that the runtime needs for the model, and was not measured
    timed: Timed | None = None
    tokens_per_second: float | None = None

    def outputs(self, held_out: bool | None = None) -> list[OutputError]:
        return summaries(score for score in self.scores if held_out in (None, score.held_out))

    def error(self, held_out: bool | None = None) -> float:
        return max((output.error for output in self.outputs(held_out)), default=0.0) if self.ran else math.inf

    def uses(self, budget: Budget, held_out: bool | None = None) -> float:
        outputs = self.judged_outputs() if held_out is None else self.outputs(held_out)
        return budget.used_by(outputs) if self.ran else math.inf

    def judged_outputs(self) -> list[OutputError]:
        """Rounding is fitted to the other examples, so a mean over all could flatter the held-out ones."""
        return [*self.outputs(), *(output for output in self.outputs(held_out=True) if output.kl is not None)]

    def hardest(self, budget: Budget) -> list[Score]:
        return sorted(self.scores, key=lambda score: -budget.used_by(summaries([score])))

    @property
    def ran(self) -> bool:
        return self.failure is None and self.stopped_at_memory is None


def observe(
    format_name: str, runtime_name: str, folder: Path, standard: Standard, cases: Sequence[Case], purpose: Purpose
) -> Observation:
    is_trial, warm = purpose == "trial", _warm.pop((format_name, runtime_name), None)
    if warm and not is_trial:
        warm.close()
    runtime = warm if warm and is_trial else FORMATS[format_name].start(runtime_name)
    runtime.is_trial = is_trial
    with scratch() as answers:  # they wait on disk, so that comparing them is not counted as the model's memory
        with ExitStack() as running:
            running.callback(runtime.close)
            try:
                with system.measuring_growth(runtime.pid) as growth:
                    started = time.perf_counter()
                    runtime.load(folder)
                    load_seconds = time.perf_counter() - started
                    model = TimedModel(runtime)
                    for count, case in enumerate(sorted(cases, key=lambda case: case.number), 1):
                        progress.say(f"{runtime_name}: example {count} of {len(cases)}")
                        (answers / str(case.number)).write_bytes(arrays.pack(model.answer(case.example)))
                latency, timed = (0.0, None) if is_trial else model.latency()
                if purpose != "verdict" and runtime.keep_for_trials():
                    running.pop_all()
                    _warm[format_name, runtime_name] = runtime
            except GateError as error:
                return Observation(runtime=runtime_name, version=runtime.version, failure=str(error))
        comparison = Comparison(standard)
        for case in cases:
            comparison.add(case, arrays.unpack((answers / str(case.number)).read_bytes()))
    surveys = comparison.surveys.values()
    yardsticks = [yardstick for survey in surveys for yardstick in survey.yardsticks.values()]
    return Observation(
        runtime=runtime_name,
        version=runtime.version,
        scores=comparison.scores,
        dead_outputs=comparison.dead_outputs(),
        source_fault=next((survey.fault for survey in surveys if survey.fault), None),
        has_negligible_channels=any(yardstick.has_negligible_channels for yardstick in yardsticks),
        load_seconds=load_seconds,
        latency_seconds=latency,
        timed=timed,
        tokens_per_second=model.tokens_per_second(),
        memory=runtime.arena or growth.bytes,
        is_arena=runtime.arena is not None,
    )
