"""Damage of each kind must show, and ordinary noise must read as what it is."""

import math

import numpy as np
import pytest

from coldchain.sources.answers import nudged
from coldchain.validation.measure import Yardstick, measure

SEEDS = range(5)
SHAPES = [(1, 50, 16), (32, 10), (1, 1000), (4, 8, 8, 3), (1, 6, 20, 20), (16,)]


def answers(seed, shape, calls=2):
    return np.random.default_rng(seed).standard_normal((calls, *shape))


def noisy(want, level, seed=99):
    return want + level * np.random.default_rng(seed).standard_normal(want.shape)


def measured(got, want, **options):
    return measure(list(np.float32(got)), list(np.float32(want)), **options)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("calls", [2, 8])
@pytest.mark.parametrize("shape", SHAPES)
def test_noise_reads_as_its_share_of_the_variation(shape, calls, seed):
    want = answers(seed, shape, calls)
    assert 0.007 < measured(noisy(want, 0.01), want).error < 0.03


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 3), (8,), (8, 1)])
def test_outputs_of_few_numbers(shape, seed):
    want = 288 + answers(seed, shape, 8)
    assert measured(noisy(want, 0.005), want).error < 0.03
    assert measured(noisy(want, 0.2), want).error > 0.1


def test_many_single_numbers_read_near_their_average_yet_one_wrong_one_shows():
    want = answers(0, (1, 1), 500)
    got = noisy(want, 0.02)
    assert 0.015 < measured(got, want).error < 0.04
    got[7] = want[7] + 0.3 * max(1, abs(want[7].item()))
    assert measured(got, want).error > 0.1


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("offset", ["one", "each position", "each row"])
def test_an_offset_hides_nothing(shape, offset):
    want = answers(0, shape)
    sizes = {"one": (), "each position": shape, "each row": (2, *shape[:-1], 1)}[offset]
    if offset == "each row" and len(shape) == 4 and shape[-1] == 3:
        sizes = (1, *sizes[1:])  # a pixel's brightness is no offset
    want += 1000 * np.random.default_rng(1).standard_normal(sizes)
    assert measured(noisy(want, 0.17), want).error > 0.1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@pytest.mark.parametrize("large", [1, 4])
@pytest.mark.parametrize("ratio", [20, 1e4])
def test_large_channels_hide_nothing_on_any_axis(axis, large, ratio, seed):
    scale = np.where(np.arange(5) < large, ratio, 1).reshape([-1 if at == axis else 1 for at in range(4)])
    want = answers(seed, (5, 5, 5, 5)) * scale
    assert measured(noisy(want, 0.2), want).error > 0.1
    assert measured(noisy(want, 0.01 * scale), want).error < 0.03


@pytest.mark.parametrize("shape", [(1, None, 16), (1, None, 3), (1, 6, None), (2, None)])
def test_a_loud_position_on_a_dynamic_axis_hides_nothing(shape):
    want = [answers(length, [size or length for size in shape], 1)[0] for length in (30, 40, 50)]
    scales = [np.ones_like(each) for each in want]
    for scale in scales:
        np.moveaxis(scale, shape.index(None), 0)[:2] = 1000
    want = [each * scale for each, scale in zip(want, scales, strict=True)]
    assert measure([noisy(each, 0.17) for each in want], want).error > 0.1
    assert measure([noisy(each, 0.01 * scale) for each, scale in zip(want, scales, strict=True)], want).error < 0.03


def test_certainty_is_no_mask():
    logits = answers(0, (16, 5)) + 25 * np.eye(5)[np.arange(16) % 5]
    assert measured(softmax(noisy(logits, 0.3)), softmax(logits)).error < 1e-3


def test_rare_scores_beside_boxes():
    boxes, scores = 320 + 100 * answers(0, (1, 500, 4)), 1 / (1 + np.exp(12 - 3 * answers(1, (1, 500, 20))))
    want = np.concatenate([boxes, scores], -1)
    assert measured(np.concatenate([boxes, 0 * scores], -1), want).error > 0.5
    assert (
        measured(np.concatenate([noisy(boxes, 1), scores * noisy(np.ones_like(scores), 0.01)], -1), want).error < 0.03
    )


@pytest.mark.parametrize("mask", [-1e9, -1e4, -100, 1e6, -np.inf, np.finfo(np.float32).min, "added", "twice"])
def test_masks_hide_nothing_and_match_by_position(mask):
    data, where = answers(0, (1, 20, 16)), answers(1, (1, 20, 16)) > 1

    def masked(x, where=where):
        if mask == "twice":
            return x - 1e9 * where - 1e9 * np.roll(where, 1)
        return x - 1e4 * where if mask == "added" else np.where(where, mask, x)

    assert measured(masked(noisy(data, 0.2)), masked(data)).error > 0.1
    assert measured(masked(noisy(data, 0.01)), masked(data)).error < 0.03
    assert measured(masked(data, np.roll(where, 1)), masked(data)).error > 1


@pytest.mark.parametrize("loud", [0, 1, 31])
def test_one_wrong_row_among_many(loud):
    calls = [answers(0, (32, 16), 1)[0], answers(1, (31, 16), 1)[0]]
    calls[0][1 : 1 + loud] *= 1000
    calls[1][: loud - 1 if loud else 0] *= 1000
    got = [each.copy() for each in calls]
    got[0][0] = noisy(got[0][0], 0.2)
    assert measure(got, calls).error > 0.1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("calls", [2, 4, 32])
def test_channels_that_are_nearly_dead_raise_no_alarm(calls, seed):
    before = answers(seed, (1, 512), calls) + answers(seed + 9, (1, 512), 1)
    assert measured(np.maximum(noisy(before, 0.01), 0), np.maximum(before, 0)).error < 0.04


def test_a_position_that_never_changes_raises_no_alarm():
    want = answers(0, (1, 12, 32), 4)
    want[:, :, 0] = want[0, :, 0]
    assert measured(noisy(want, 0.01), want).error < 0.03


def test_ids_are_equal_or_not():
    want = 100_000 + np.random.default_rng(0).permutation(200).reshape(2, 1, 100)
    got = want + (np.arange(100) < 10)
    for kind in (np.int32, np.float32):
        read = measure(list(kind(got)), list(kind(want)))
        assert (read.meaning, read.agreement, read.error) == ("ids", 0.9, pytest.approx(0.1, rel=0.01))
    assert measure([np.int64([2**60, 1])], [np.int64([2**60 + 1, 1])]).agreement == 0.5


def test_the_background_is_no_answer():
    want = answers(0, (1, 40, 40)) > 2.5
    assert measure(list(np.zeros_like(want)), list(want)).error == 1


@pytest.mark.parametrize(
    ("last", "name", "meaning"),
    [
        (softmax, "output", "probabilities"),
        (lambda x: np.log(softmax(x)), "output", "logits"),
        (lambda x: np.where(np.arange(10) < 9, x, -1e9), "output", "logits"),
        (lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True), "output", "embedding"),
        (lambda x: x, "start_logits", "logits"),
        (lambda x: x, "scores", "values"),
        (lambda x: 1 / (1 + np.exp(-x)), "scores", "probabilities"),
    ],
)
def test_meanings_are_inferred(last, name, meaning):
    want = last(answers(0, (4, 10)))
    assert measured(want, want, name=name).meaning == meaning


@pytest.mark.parametrize("meaning", ["logits", "probabilities"])
def test_kl_and_agreement(meaning):
    want, got = np.array([[[0.6, 0.4], [0.1, 0.9]]]), np.array([[[0.4, 0.6], [0.1, 0.9]]])
    read = measured(*((np.log(got) + 7, np.log(want)) if meaning == "logits" else (got, want)), meaning=meaning)
    assert (read.kl, read.agreement) == (pytest.approx(0.2 * math.log(1.5) / 2, rel=1e-4), 0.5)


def test_a_vocabulary_is_judged_in_pieces_and_counts_half(monkeypatch):
    monkeypatch.setattr("coldchain.validation.measure.PIECE", 100_000)
    want = answers(0, (1, 120, 5000))
    got = want.copy()
    got[1, 0, 100:] = noisy(got[1, 0, 100:], 0.2)
    read = measured(got, want, meaning="logits")
    assert (read.error, read.kl) == (pytest.approx(0.1, rel=0.1), pytest.approx(0.2**2 / 2 / 12, rel=0.1))


def test_cosine_is_the_worst_rows():
    assert measured([[[1, 0], [3, 4]]], [[[1, 0], [0, 1]]], meaning="embedding").cosine == pytest.approx(0.8)


def test_what_rounding_does_to_the_source_is_allowed_for_where_it_does_it():
    want = answers(0, (1, 50, 8))
    want[..., 0] *= 1e-8  # such as the mean of what was normalized
    rerun, yardstick = want.copy(), Yardstick("y", list(want))
    rerun[..., 0] = 1e-8 * answers(1, (1, 50))
    got = np.concatenate([1e-8 * answers(2, (1, 50, 1)), want[..., 1:]], -1)
    assert yardstick.read(got[0], want[0]).error > 0.5
    yardstick.allow_for(rerun[0], want[0])
    assert yardstick.read(got[0], want[0]).error == 0
    got[..., 1:] = noisy(got[..., 1:], 0.01)
    assert yardstick.read(got[0], want[0]).error > 0.007


def test_a_nudge_keeps_ties_and_whole_numbers():
    x = np.float32([0.1234567, 0.1234567, 3, 0.5, np.inf, *answers(0, (100,), 1)[0]])
    up, down = nudged(x, 1), nudged(x, -1)
    assert up[0] == up[1]
    assert np.array_equal(up[2:5], x[2:5])
    assert 1e-7 < np.abs(up[5:] / x[5:] - 1).max() < 2e-6
    assert np.allclose(up[5:] - x[5:], x[5:] - down[5:], rtol=0, atol=3e-7)


@pytest.mark.parametrize(
    "want", [np.zeros((0, 3)), np.zeros((2, 0)), np.float32(3), np.full((2, 2), np.nan), np.complex64([[1j, 2]])]
)
def test_odd_outputs_equal_themselves(want):
    assert measure([np.asarray(want)], [np.asarray(want)]).error == 0
