"""Targets with backends and fixed sizes, through the whole pipeline."""

import json

import numpy as np
import pytest
import support

from coldchain.targets.tflite import TFLite

pytestmark = pytest.mark.usefixtures("warm_workers")


def live(project):
    folder = project.releases / json.loads((project.releases / "latest.json").read_text())["release"]
    return folder, json.loads((folder / "manifest.json").read_text())["targets"]


def gates(target):
    return {each["gate"]: each["detail"] for each in target["gates"]}


@pytest.mark.slow
def test_a_target_fixes_its_own_sizes_and_micro_has_an_arena(project):
    targets = "{four: {format: tflite, sizes: {batch: 4}}, mcu: {format: tflite, backends: [micro], max_error: 0.2}}"
    assert project.run(f"targets={targets}", "targets.mcu.max_memory=20KB").error is None
    folder, released = live(project)
    assert [released[name]["sizes"] for name in ("four", "mcu")] == [{"batch": 4}, {"batch": 1}]
    assert TFLite().describe(folder / "four").signatures["serving_default"].inputs["x"].shape == (4, 160)
    runtime, x = support.started("litert"), np.ones((4, 160), np.float32)
    runtime.load(folder / "four")
    np.testing.assert_allclose(
        runtime.call("serving_default", {"x": x}).outputs["output"], project.answer(x), atol=1e-5
    )
    assert "needs an arena of" in gates(released["mcu"])["memory"]
    assert "of 32 rows" in gates(released["mcu"])["accuracy"]

    assert "over max_memory" in project.run(f"targets={targets}", "targets.mcu.max_memory=1KB").error
    project.weights["head"] *= 2
    project.save_weights()
    assert project.run(f"targets={targets}").error is None
    assert "right on 32 of 32 rows" in gates(live(project)[1]["four"])["live"]


def test_sizes_that_cannot_work_are_refused(project):
    assert "Choose from batch" in project.run("targets.phone.sizes={length: 3}").error


def test_integer_io_is_integer_only_or_says_what_stayed_float(project):
    target = "targets={phone: {format: tflite, quantize: int8, integer_io: true, max_error: 0.2}}"
    assert project.run(target).error is None
    assert gates(live(project)[1]["phone"])["integers"] == "Every op computes in integers."
    (project.folder / "helper.py").write_text("from jax.numpy import sin as activation\n")
    assert project.run(target, "labels=null").error is None
    assert "SIN from step `sin`" in gates(live(project)[1]["phone"])["integers"]


def test_a_gate_names_the_users_line(project):
    (project.folder / "helper.py").write_text("import jax.numpy as jnp\n\ndef activation(x):\n    return jnp.sin(x)\n")
    error = project.run("targets={mcu: {format: tflite, backends: [micro]}}").error
    assert f"SIN from step `sin` at {project.folder / 'helper.py'}:4" in error


@pytest.mark.slow
def test_the_gpu_runs_some_examples_and_the_browser_all(project):
    x = np.random.default_rng(1).standard_normal((40, 160), np.float32)
    np.savez(project.folder / "examples.npz", x=x, y=project.answer(x).argmax(-1))
    assert project.run("targets={web: {format: tflite, backends: [gpu, browser], min_accuracy: 1}}").error is None
    target = live(project)[1]["web"]
    rows = {each["runtime"]: each["labelled"] for each in target["measurements"]}
    assert rows == {"litert": 40, "gpu": 32, "browser": 40}
    assert "within 65,504" in gates(target)["float16"]
    assert all(each["memory"] > 100_000 for each in target["measurements"] if each["runtime"] == "browser")
