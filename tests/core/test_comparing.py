import math

import numpy as np
import pytest

from coldchain.core.differences import relative_error
from coldchain.core.records import Example
from coldchain.store.arrays import put_arrays
from coldchain.validation.comparing import Comparison
from coldchain.validation.standard import Case, Standard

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
def test_the_plain_relative_error(got, want, error):
    assert relative_error(np.float32(got), np.float32(want)) == pytest.approx(error, rel=1e-6)


def compared(*pairs, origin="given", labels=None, widened=None):
    """Each pair is the converted model's answer and the source's: a dict of outputs, or just `y`."""

    def outputs(answer):
        return answer if isinstance(answer, dict) else {"y": np.float32(answer)}

    labels = labels and put_arrays({"labels": np.array(labels)})
    cases = [
        Case(
            number=number,
            example=Example(entry="main", inputs=put_arrays({"x": np.float32(number)}), origin=origin, labels=labels),
            want=put_arrays(outputs(want)),
            widened=widened and put_arrays(widened),
        )
        for number, (_, want) in enumerate(pairs, 1)
    ]
    comparison = Comparison(Standard(cases=cases))
    for case, (got, _) in zip(cases, pairs, strict=True):
        comparison.add(case, outputs(got))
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
    (score,) = compared(({}, [1])).scores
    assert (score.readings["y"].error, score.readings["y"].problem) == (inf, "is missing")


def test_top_classes_are_counted():
    (score,) = compared(([[1, 0], [1, 0], [0, 1]], [[1, 0], [0, 1], [0, 1]]), labels=[1, 1, 1]).scores
    assert (score.rows, score.agreeing, score.labelled, score.correct) == (3, 2, 3, 1)


@pytest.mark.parametrize(
    ("answer", "labels"),
    [
        ({"y": np.float32([[0.5, 0], [0.5, 0], [0, 0.5]])}, [[1, 0], [0, 1], [0, 1]]),
        ({"y": np.float32([[0.1], [0.2], [0.9]])}, [0, 1, 1]),
        ({"y": np.float32([-2, -1, 3.5])}, [0, 1, 1]),
        ({"y": np.int32([4, 5, 6])}, [4, 0, 6]),
        ({"features": np.ones((3, 9), np.float32), "y": np.float32([[2, 0], [3, 0], [0, 2]])}, [0, 1, 1]),
        ({"y": np.float32([[2, 0], [3, 0], [0, 2], [0, 2]])}, [0, 1, 1, -100]),
    ],
)
def test_accuracy_of_each_kind_of_classifier(answer, labels):
    (score,) = compared((answer, answer), labels=labels).scores
    assert (score.correct, score.labelled) == (2, 3)


def test_16_bit_noise_excuses_only_the_output_that_has_it():
    want = {"top": np.int32([1, 2, 3]), "value": np.float32([0.5, 1.5, 2.5])}
    widened = want | {"top": np.int32([1, 2, 9])}
    (score,) = compared((widened | {"value": want["value"] + 0.25}, want), widened=widened).scores
    assert score.readings["top"].error == 0
    assert score.readings["value"].error > 0.1


def test_a_broken_source_is_named():
    def fault(*answers):
        return compared(*((answer, answer) for answer in answers)).surveys["main"].fault

    assert "gives NaN in `y`" in fault([1, 2], [1, nan])
    assert "one and the same `y`" in fault([[0.5, 1]], [[0.5, 1], [0.5, 1]])
    assert fault([0.5, 1], [0.5, 1.001]) is None
    assert fault(*({"anchors": np.float32([1.5]), "y": np.float32([at])} for at in range(2))) is None
    assert fault(*[{"y": np.int32([3])}] * 2) is None
    assert "one and the same" in fault(*[{"y": np.int32([3])}] * 8)
