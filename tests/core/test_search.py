import itertools
import math

import numpy as np
import pytest

from coldchain.pipeline.precision import allocating, blaming, walking
from coldchain.pipeline.precision.allocating import Option


def blamed(harms, runs):
    """Of layers whose harms add up, and whose own errors say nothing. Also returns the number of runs."""
    asked = []

    def harm_of(names):
        asked.append(names)
        return sum(harms[name] for name in names)

    return blaming.blame(dict.fromkeys(harms, 0.004), dict.fromkeys(harms, 1000), harm_of, runs), len(asked)


@pytest.mark.parametrize("fault", [16, 1e4, math.inf])
@pytest.mark.parametrize("seed", range(10))
def test_the_one_layer_at_fault_is_found(seed, fault):
    rng = np.random.default_rng(seed)
    harms = {f"layer{at}": harm for at, harm in enumerate(rng.uniform(0.001, 0.006, 60))}
    harms[culprit := f"layer{rng.integers(60)}"] = fault
    found, runs = blamed(harms, 12)
    assert found.pop(culprit) > 10 * sum(found.values())
    assert runs <= 13


def test_layers_with_one_job_are_weighed_together():
    jobs = {"query": 1, "key": 1, "value": 4, "up": 2, "down": 30}
    harms = {f"block{at}/{job}": harm / 1000 for at in range(30) for job, harm in jobs.items()}
    found, _ = blamed(harms, 12)
    assert all(0.4 < found[name] / harms[name] < 2.5 for name in harms)


@pytest.mark.parametrize("seed", range(10))
def test_each_size_gets_the_best_bits(seed):
    rng = np.random.default_rng(seed)
    options = {
        f"layer{at}": [Option(bits, int(size) * bits, harm / 4**bits) for bits in (4, 8, 16)]
        for at, (size, harm) in enumerate(zip(rng.lognormal(8, 1.5, 6), rng.lognormal(0, 2, 6), strict=True))
    }
    least = sum(own[0].size for own in options.values())
    room = least // 2
    every = [(sum(o.size for o in each), sum(o.harm for o in each)) for each in itertools.product(*options.values())]
    curve = allocating.curve(options, room)
    assert (curve[0].bits, curve[0].added) == ({}, 0)
    assert curve[-1].added <= room
    assert curve[-1].harm <= 1.0001 * min(harm for size, harm in every if size - least <= 0.99 * room)
    chosen = [next(o for o in own if o.bits == curve[-1].bits.get(name, 4)) for name, own in options.items()]
    assert (sum(o.size for o in chosen) - least, sum(o.harm for o in chosen)) == pytest.approx(curve[-1][1:])


@pytest.mark.parametrize(("power", "most_trials", "slack"), [(1, 1, 1.03), (0.5, 5, 1.1), (2, 5, 1.1)])
def test_a_walk_corrects_its_predictions(power, most_trials, slack):
    harms, costs, tried = np.linspace(1, 0, 201), np.linspace(1, 2, 201), []
    results = 2 * np.sqrt(harms**power)
    found = walking.walk(harms, costs, lambda at: tried.append(at) or results[at], (0, results[0]), goal=0.9)
    assert results[found] <= 0.9
    assert costs[found] <= slack * costs[np.argmax(results <= 0.9)]
    assert len(tried) <= most_trials


def test_a_fault_beyond_measure_costs_only_its_own_layer():
    """As when one layer overflows: the first miss says nothing of how much is needed."""
    harms, costs = [1e6, *np.linspace(0.3, 0, 100)], np.linspace(1, 2, 101)
    assert walking.walk(harms, costs, lambda at: math.sqrt(harms[at]), (0, 1e3), goal=0.9) == 1
