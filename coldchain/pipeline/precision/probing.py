"""Weigh the layers with one float model that has a noise dial on each. This runs in workers."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from coldchain.core import progress
from coldchain.core.errors import GateError
from coldchain.core.records import Optimized, Record
from coldchain.graph import storage
from coldchain.pipeline.precision.blaming import blame
from coldchain.quantization.noising import DIALS
from coldchain.quantization.plan import Plan
from coldchain.store.arrays import read_arrays
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS
from coldchain.validation.budget import Budget
from coldchain.validation.comparing import Comparison, Score, summaries
from coldchain.validation.standard import Case, Standard


class Job(Record):
    format: str
    runtime: str
    standard: Standard
    budget: Budget
    cases: list[Case]


def write(optimized: Optimized, target: Target, names: Sequence[str], folder: Path) -> None:
    format = FORMATS[target.format]
    model = format.noised(storage.load(optimized.model), names)
    format.write(model, format.options.model_validate({"format": format.name}), Plan(), folder)


def blamed(
    job: Job, folder: Path, errors: dict[str, float], sizes: dict[str, int], runs: int
) -> dict[str, float] | None:
    with closing(FORMATS[job.format].start(job.runtime)) as runtime:

        def harm_of(names: Sequence[str]) -> float:
            progress.say(f"adding noise to {len(names)} of {len(errors)} layers")
            dials = np.array([error if name in names else 0 for name, error in errors.items()], np.float32)
            comparison = Comparison(job.standard)
            for case in job.cases:
                inputs = read_arrays(case.example.inputs) | {DIALS: dials}
                comparison.add(case, runtime.call(case.example.entry, inputs).outputs)
            return harm(comparison.scores, job.budget)

        try:
            runtime.load(folder)
            return blame(errors, sizes, harm_of, runs)
        except GateError:
            return None


def harm(scores: Sequence[Score], budget: Budget) -> float:
    """A mean over the examples, as the worst of them would add up less well."""
    return float(np.mean([min(budget.used_by(summaries([score])), 1e3) ** 2 for score in scores]))
