import math

import numpy as np
import pytest

from coldchain.core.records import Layer
from coldchain.pipeline.precision import search


class Simulated:
    """Layers whose errors add in squares, and whose own estimates of them say nothing."""

    def __init__(self, errors, sizes):
        self.errors = {f"layer{at}": error for at, error in enumerate(errors)}
        self.layers = [Layer(name=name, size=size, error=0.004) for name, size in zip(self.errors, sizes, strict=True)]
        self.trials = 0

    def error_keeping(self, keep):
        self.trials += 1
        return math.hypot(*(error for name, error in self.errors.items() if name not in keep))

    def keep_for(self, goal):
        return search.choose(search.blame(self.layers, self.error_keeping), self.error_keeping, goal)


@pytest.mark.parametrize("fault", [0.2, 5.0, math.inf])
@pytest.mark.parametrize("seed", range(10))
def test_the_one_layer_at_fault_is_found(seed, fault):
    rng = np.random.default_rng(seed)
    errors, culprit = rng.uniform(0.001, 0.004, 60), rng.integers(60)
    errors[culprit] = fault
    model = Simulated(errors, rng.integers(1000, 9000, 60).tolist())
    assert model.keep_for(0.04) == (f"layer{culprit}",)
    assert model.trials <= search.BLAME_TRIALS + 1 + search.CHOICE_TRIALS


def test_error_that_is_spread_evenly_is_paid_for_with_the_small_layers():
    model = Simulated([0.01] * 64, [100, 100_000] * 32)
    keep = model.keep_for(0.06)
    assert model.error_keeping(keep) <= 0.06
    assert {layer.size for layer in model.layers if layer.name in keep} == {100}


def test_keeping_every_layer_is_no_answer():
    assert Simulated([0.01] * 8, [100] * 8).keep_for(0.001) is None
