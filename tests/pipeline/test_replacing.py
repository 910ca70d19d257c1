"""Whole runs over a live release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from coldchain.store.home import home

pytestmark = pytest.mark.usefixtures("warm_workers")

PHONE = "targets={phone: {format: tflite}}"


def live(project):
    return json.loads((project.releases / "latest.json").read_text())["release"]


def test_a_drop_in_accuracy_is_stopped_though_the_live_release_had_no_labels(project):
    first = project.run("labels=null")
    project.weights["head"] = np.roll(project.weights["head"], 1, axis=1)
    project.save_weights()
    shutil.rmtree(home("store"))  # as on another machine
    worse = project.run()
    assert (worse.status, live(project)) == ("failed", first.release)
    for target in ("web", "phone"):
        assert f"`{target}` was stopped by the live gate" in worse.error
    assert f"0 of 32 rows (0.0%), and the live release, {first.release}, on 32 of 32" in worse.error
    assert "0 of 32 rows" in Path(worse.report).read_text()
    assert project.run("publish.max_accuracy_drop=100%").status == "released"


def test_harder_examples_are_no_drop(project):
    project.run(PHONE)
    with np.load(project.folder / "examples.npz") as examples:
        x, y = examples["x"], examples["y"]
    np.savez(project.folder / "examples.npz", x=x, y=np.where(np.arange(32) % 2, y, (y + 1) % 10))
    project.weights["head"] *= 2
    project.save_weights()
    outcome = project.run(PHONE)
    gates = json.loads((project.releases / outcome.release / "manifest.json").read_text())["targets"]["phone"]["gates"]
    assert outcome.status == "released"
    assert gates[-1]["detail"].count("16 of 32") == 2


def test_integer_inputs_in_place_of_floats_wait_for_promote(project):
    first = project.run(PHONE)
    int8 = (PHONE, "targets.phone.quantize=int8", "targets.phone.max_error=0.9", "labels=null")
    outcome = project.run(*int8, "targets.phone.integer_io=true")
    assert (outcome.status, live(project)) == ("held", first.release), outcome.error
    assert "input `x` of serving_default was float32, and is int8" in outcome.reason


def test_the_manifest_names_the_final_weights_that_beat_a_step(project):
    run = project.folder / "run"
    (run / "checkpoint-500").mkdir(parents=True)
    for folder in (run, run / "checkpoint-500"):
        shutil.copy(project.folder / "weights.msgpack", folder)
    outcome = project.run(PHONE, "source.checkpoint=run")
    assert json.loads(Path(outcome.url, "manifest.json").read_text())["source"]["file"] == "weights.msgpack"


def test_an_edit_to_an_asset_makes_a_release_and_redoes_nothing_else(project):
    for text in ("cat", "dog"):
        (project.folder / "labels.txt").write_text(text)
        outcome = project.run(PHONE, f"assets=[{project.folder}/labels.txt]")
        assert (project.releases / live(project) / "assets/labels.txt").read_text() == text
    assert [ended.stage for ended in outcome.stages if not ended.cached] == ["publish"]
