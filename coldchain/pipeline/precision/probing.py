"""Weigh the layers with one float model that has a noise dial on each. This runs in workers."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from coldchain.core import progress
from coldchain.core.errors import GateError
from coldchain.core.records import Optimized
from coldchain.graph import storage
from coldchain.pipeline.precision.blaming import blame
from coldchain.pipeline.precision.measuring import measure
from coldchain.quantization.noising import DIALS
from coldchain.store.arrays import read_arrays
from coldchain.targets.base import Runtime
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS
from coldchain.validation.budget import Budget, budget_of
from coldchain.validation.comparing import Comparison, Score, summaries
from coldchain.validation.standard import Case, Standard


def blamed(
    optimized: Optimized,
    target: Target,
    runtime: str,
    standard: Standard,
    cases: Sequence[Case],
    errors: dict[str, float],
    sizes: dict[str, int],
    runs: int,
) -> dict[str, float] | None:
    format, budget = FORMATS[target.format], budget_of(target)

    def harm_of(running: Runtime, names: Sequence[str]) -> float:
        progress.say(f"adding noise to {len(names)} of {len(errors)} layers")
        dials = np.array([error if name in names else 0 for name, error in errors.items()], np.float32)
        comparison = Comparison(standard)
        for case in cases:
            inputs = read_arrays(case.example.inputs) | {DIALS: dials}
            comparison.add(case, running.call(case.example.entry, inputs).outputs)
        return harm(comparison.scores, budget)

    noisy = format.noised(storage.load(optimized.model), list(errors))
    try:
        return measure(noisy, format, runtime, lambda running: blame(errors, sizes, partial(harm_of, running), runs))
    except GateError:
        return None


def harm(scores: Sequence[Score], budget: Budget) -> float:
    """A mean over the examples, as the worst of them would add up less well."""
    return float(np.mean([min(budget.used_by(summaries([score])), 1e3) ** 2 for score in scores]))
