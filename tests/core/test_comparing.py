import math

import numpy as np
import pytest

from coldchain.results import Example
from coldchain.store.arrays import put_arrays
from coldchain.validation.comparing import Comparison
from coldchain.validation.error import relative_error

nan, inf = math.nan, math.inf


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([0.3, 0.4], [0, 0], 0.5),
        ([nan, -inf, 3, 4.5], [nan, -inf, 3, 4], 0.1),
        ([3e30, 4.5e30], [3e30, 4e30], 0.1),
        ([nan, 1], [1, 1], inf),
        ([1, 1], [nan, 1], inf),
        ([inf], [-inf], inf),
        ([[1, 1]], [1, 1], inf),
        ([], [], 0),
    ],
)
def test_error_is_the_contracts(got, want, error):
    assert relative_error(np.float32(got), np.float32(want)) == pytest.approx(error, rel=1e-6)


def compared(*pairs, origin="given", labels=None):
    comparison = Comparison()
    labels = labels and put_arrays({"labels": np.array(labels)})
    for number, (got, want) in enumerate(pairs, 1):
        example = Example(entry="main", inputs=put_arrays({}), origin=origin, labels=labels)
        comparison.add(number, example, {"y": np.float32(got)} if got else {}, {"y": np.float32(want)})
    return comparison


def test_an_output_is_dead_only_if_the_sources_is_alive():
    assert compared(([100], [100]), ([100], [101])).dead_outputs() == ["y"]
    assert compared(([0, 0], [1, 2]), ([0], [1])).dead_outputs() == ["y"]
    assert compared(([100], [100]), ([100], [100])).dead_outputs() == []
    assert compared(([100], [100]), ([102], [101])).dead_outputs() == []


def test_a_probe_serves_only_the_dead_model_gate():
    comparison = compared(([1], [1]), ([1], [9]), origin="probe")
    assert (comparison.scores, comparison.dead_outputs()) == ([], ["y"])


def test_a_missing_output_is_infinitely_wrong():
    (score,) = compared((None, [1])).scores
    assert (score.error, score.problem) == (inf, "is missing")


def test_top_classes_are_counted():
    (score,) = compared(([[1, 0], [1, 0], [0, 1]], [[1, 0], [0, 1], [0, 1]]), labels=[1, 1, 1]).scores
    assert (score.rows, score.agreeing, score.labelled, score.correct) == (3, 2, 3, 1)
