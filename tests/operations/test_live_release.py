"""What keeps a validated release from replacing the live one."""

import json
import random
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from operations.candidates import candidate, config_for, validated

from coldchain.core.records import Baseline, Signature
from coldchain.releases import accuracy, operating
from coldchain.releases.accuracy import Tally
from coldchain.releases.publishing import publish
from coldchain.store import cache

NOW = datetime.now(UTC)


def tensor(*shape, dtype="float32"):
    return {"dtype": dtype, "shape": shape}


INPUTS, OUTPUTS = {"x": tensor("batch", 3), "mask": tensor("rows", 3)}, {"y": tensor("batch", 3)}


def shaped(version, inputs=INPUTS, outputs=OUTPUTS, entries=("serving_default",), targets=(("web", "tfjs"),)):
    plain = candidate(version)
    signatures = dict.fromkeys(entries, Signature(inputs=inputs, outputs=outputs))
    files = plain.targets["web"].artifact.files
    return plain.model_copy(
        update={
            "traced": plain.traced.model_copy(update={"signatures": signatures}),
            "targets": {name: validated(name, format, files) for name, format in targets},
        }
    )


def begun(version, minutes_ago):
    return shaped(version).model_copy(update={"began": NOW - timedelta(minutes=minutes_ago)})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"targets": [("site", "tfjs")]}, "target `web` is gone"),
        ({"targets": [("web", "saved_model")]}, "was tfjs, and is saved_model"),
        ({"entries": ["encode"]}, "entry point `serving_default` is gone"),
        ({"inputs": {"x": INPUTS["x"]}}, "input `mask` is gone"),
        ({"inputs": INPUTS | {"more": tensor(1)}}, "input `more` is new"),
        ({"inputs": INPUTS | {"x": tensor(1, 3)}}, "was float32[batch, 3], and is float32[1, 3]"),
        ({"inputs": INPUTS | {"x": tensor("batch", 3, dtype="int32")}}, "is int32[batch, 3]"),
        ({"inputs": INPUTS | {"mask": tensor("batch", 3)}}, "must now have the same size"),
        ({"outputs": {"z": OUTPUTS["y"]}}, "output `y` is gone"),
        ({"outputs": {"y": tensor("batch", 4)}}, "is float32[batch, 4]"),
        ({"outputs": {"y": tensor("batch", 3, 1)}}, "is float32[batch, 3, 1]"),
    ],
)
def test_a_release_that_would_break_callers_waits_for_promote(local, change, words):
    live = publish(local.config, shaped(1)).release
    waiting = publish(local.config, shaped(2, **change))
    assert (waiting.status, local.live) == ("held", live)
    assert words in waiting.reason
    before = local.listing()
    assert (publish(local.config, shaped(2, **change)), local.listing()) == (waiting, before)
    assert operating.promote(local.config).release == local.live == waiting.release
    assert publish(local.config, shaped(3, **change)).status == "released"


@pytest.mark.parametrize(
    "change",
    [
        {"targets": [("web", "tfjs"), ("server", "saved_model")]},
        {"entries": ["serving_default", "encode"]},
        {"outputs": OUTPUTS | {"z": tensor(1)}},
        {"inputs": {"mask": tensor("m", 3), "x": tensor("n", 3)}, "outputs": {"y": tensor("n", 3)}},
    ],
)
def test_a_compatible_release_goes_live_past_one_that_waits(local, change):
    first = publish(local.config, shaped(1)).release
    assert publish(local.config, shaped(2, entries=["other"])).status == "held"
    third = publish(local.config, shaped(3, **change))
    assert (third.status, third.reason, local.live) == ("released", None, third.release)
    assert operating.rollback(local.config).release == first


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (["batch <= 512"], ["n <= 256"], "`n <= 256` now refuses n 257"),
        ([], ["mod(n, 2) == 0"], "refuses n 1"),
        (["mod(batch, 8) == 0"], ["mod(n, 16) == 0"], "refuses n 8"),
        (["batch + rows <= 64"], ["n <= m"], "refuses m 1, n 2"),
        (["batch <= 256"], ["n <= 512"], None),
        (["mod(batch, 16) == 0"], ["mod(n, 8) == 0"], None),
        (["batch + rows <= 64"], ["n <= 64", "m + n <= 64"], None),
        (["batch <= 256"], [], None),
    ],
)
def test_a_tighter_constraint_breaks_callers(local, old, new, words):
    def constrained(plain, constraints):
        return plain.model_copy(update={"traced": plain.traced.model_copy(update={"constraints": constraints})})

    publish(local.config, constrained(shaped(1), old))
    renamed = shaped(2, inputs={"x": tensor("n", 3), "mask": tensor("m", 3)})
    reason = publish(local.config, constrained(renamed, new)).reason
    assert words in reason if words else reason is None


def test_a_damaged_live_release_does_not_stop_its_replacement(local):
    local.write(f"{publish(local.config, shaped(1)).release}/manifest.json", b"{")
    assert publish(local.config, shaped(2)).status == "released"


def test_a_run_that_began_earlier_is_uploaded_and_is_not_the_newest(place):
    later, earlier = publish(place.config, begun(2, minutes_ago=1)), publish(place.config, begun(1, minutes_ago=9))
    assert (earlier.status, place.live) == ("held", later.release)
    assert "began after this one" in earlier.reason
    assert operating.promote(place.config).release == later.release
    assert operating.promote(place.config, earlier.release).release == place.live == earlier.release


def test_the_order_of_runs_is_known_to_other_machines(local, monkeypatch):
    publish(local.config, begun(2, minutes_ago=1))
    monkeypatch.setattr(cache, "lookup", lambda *_: None)
    assert publish(local.config, begun(1, minutes_ago=9)).status == "held"


def test_a_later_run_that_changed_nothing_counts_too(local):
    publish(local.config, begun(1, minutes_ago=30))
    assert publish(local.config, begun(1, minutes_ago=1)).status == "unchanged"
    assert publish(local.config, begun(2, minutes_ago=9)).status == "held"


def test_a_clock_in_the_future_holds_nothing_back(local):
    publish(local.config, begun(1, minutes_ago=-600))
    assert publish(local.config, begun(2, minutes_ago=1)).status == "released"


@pytest.mark.parametrize("seed", range(8))
def test_in_whatever_order_runs_finish_the_last_to_begin_is_live(local, seed):
    rng = random.Random(seed)
    runs = [(rng.randrange(3), age) for age in rng.sample(range(1, 7), 6)]
    releases = {age: publish(local.config, begun(version, age)).release for version, age in runs}
    assert local.live == releases[1] == operating.promote(local.config).release


def test_a_release_is_compared_again_if_another_went_live_meanwhile(local):
    first, second = (publish(local.config, shaped(version)).release for version in (1, 2))

    def compared(**baseline):
        return publish(local.config, shaped(3).model_copy(update={"baseline": Baseline(**baseline)}))

    assert (compared(release=first), local.live) == (None, second)
    assert compared(release=second, failures=["No answer."]).status == "held"
    assert compared(release=second).status == "released"


@pytest.mark.parametrize(
    ("was", "now", "rows", "allowed", "passed"),
    [
        (324, 47, 360, None, False),
        (324, 310, 360, None, False),
        (324, 316, 360, None, True),
        (32, 31, 32, None, True),
        (32, 28, 32, None, False),
        (9000, 8850, 10_000, None, True),
        (9000, 8750, 10_000, None, False),
        (90, 89, 100, 0, False),
        (90, 90, 100, 0, True),
        (90, 80, 100, 0.1, True),
    ],
)
def test_a_drop_is_clear_when_chance_does_not_explain_it(was, now, rows, allowed, passed):
    now, was = Tally(correct=now, rows=rows), Tally(correct=was, rows=rows)
    assert accuracy.judge("serving_default", now, was, "abc", allowed).passed is passed


def test_what_the_first_version_wrote_opens_whole_and_carries_on(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("written-by-0.1"), tmp_path / "models")  # never regenerate it
    config, stored = config_for(folder), json.loads((folder / "model/history.json").read_text())
    overview = operating.overview(config)
    assert (overview.live, overview.held) == ("f1f7c5381d24", True)
    for each in overview.releases:
        written = json.loads((folder / "model" / each.release / "manifest.json").read_text())
        assert json.loads(each.manifest.model_dump_json(exclude_unset=True)) == written
        assert operating.verify(config, each.release) == (each.release, [])
    assert operating.promote(config, "bc6a").release == "bc6a0ea40b37"
    assert "target `phone` is gone" in publish(config, candidate(1)).reason
    events = json.loads((folder / "model/history.json").read_text())["events"]
    assert events[:-2] == stored["events"]
