"""The precision search, from a config to a release."""

import json

import numpy as np
import pytest

from coldchain.pipeline.precision.candidates import Candidates

pytestmark = pytest.mark.usefixtures("warm_workers")

# The second branch hardly reaches the output, so 4 bits do for it.
TWO_BRANCHES = """
import jax.numpy as jnp

def classify(weights, x):
    a, b, c, d = (layer["kernel"] for layer in weights["layers"].values())
    return (jnp.tanh(jnp.tanh(x @ a) @ b) + jnp.tanh(jnp.tanh(x @ c) @ d) / 50) @ weights["head"]
"""
SLIGHT = {"layers/2/kernel", "layers/3/kernel"}


def released(project, target):
    outcome = project.run(f"targets={{phone: {json.dumps({'format': 'tflite', **target})}}}")
    assert outcome.status == "released", outcome.error
    return json.loads((project.releases / outcome.release / "manifest.json").read_text())["targets"]["phone"]


@pytest.fixture
def project(project):
    (project.folder / "model.py").write_text(TWO_BRANCHES)
    return project


def test_auto_gives_4_bits_to_what_can_bear_them_and_the_next_release_starts_there(project, monkeypatch):
    monkeypatch.setattr(Candidates, "harm_of", None)  # the probe alone has to find them
    first = released(project, {"quantize": "auto", "max_error": 0.03})
    assert first["mode"] == "int4"
    assert {"layers/0/kernel", "layers/1/kernel"} <= first["choices"]["bits"].keys()
    assert not SLIGHT & first["choices"]["bits"].keys()
    assert first["error"] <= 0.03
    assert len(first["trials"]) <= 7
    errors = [point["error"] for point in first["curve"]]
    assert errors == sorted(errors, reverse=True) and len(errors) > 2

    project.weights["head"] *= np.float32(1.01)
    project.save_weights()
    second = released(project, {"quantize": "auto", "max_error": 0.03})
    assert (second["choices"], len(second["trials"])) == (first["choices"], 1)
    assert "no search" in second["notes"][0]


def test_fit_spends_its_room_where_it_helps(project):
    tight, roomy = (released(project, {"quantize": "fit", "max_size": size}) for size in (100_000, 300_000))
    assert 85_000 < tight["size"] <= 100_000
    assert not SLIGHT & tight["choices"]["bits"].keys()
    assert (roomy["mode"], roomy["error"] < tight["error"] / 5) == ("float16", True)
    assert "over max_size" in project.run("targets={phone: {format: tflite, quantize: fit, max_size: 20kB}}").error
    assert "needs max_size" in project.run("targets={phone: {format: tflite, quantize: fit}}").error


def test_fit_gives_up_blocks_when_they_are_too_large(project):
    blocks = released(project, {"quantize": "int4", "mixed_precision": False, "max_error": 1})
    lean = released(project, {"quantize": "fit", "max_size": blocks["size"] - 1000, "max_error": 1})
    assert (lean["mode"], lean["choices"]["thrift"], lean["choices"]["effort"]) == ("int4", 1, 2)
    assert lean["size"] <= blocks["size"] - 1000 and lean["error"] < 1.5 * blocks["error"]


@pytest.mark.parametrize(("loudness", "status"), [(9, "released"), (40, "failed")])
def test_no_bytes_go_to_error_that_the_input_s_rounding_causes(project, loudness, status):
    x = np.random.default_rng(0).standard_normal((32, 160)).astype(np.float32)
    x[:, 0] *= loudness  # it takes the input's 256 levels
    project.weights["layers"]["0"]["kernel"][0] /= loudness
    project.save_weights()
    np.savez(project.folder / "examples.npz", x=x, y=np.zeros(32, int))
    outcome = project.run("targets={phone: {format: tflite, quantize: int8, integer_io: true}}")
    assert outcome.status == status
    assert set(outcome.targets[0].kept) <= {"head"}  # 1% of the weights
    assert outcome.targets[0].error > 0.05
    assert status == "released" or "Rounding the inputs and outputs to int8 takes" in outcome.error


def test_float_activations_come_before_bytes(project):
    """Weights of three values lose nothing in 8 bits, so all the error is the activations'."""
    for layer in project.weights["layers"].values():
        layer["kernel"] = np.sign(np.rint(layer["kernel"] * 12)) / 10
    project.weights["head"] = np.sign(project.weights["head"])
    project.save_weights()
    project.config.write_text(project.config.read_text().replace("examples: examples.npz\nlabels: y\n", ""))
    found = released(project, {"quantize": "dynamic", "max_error": 0.002})
    assert found["choices"]["relaxed"].keys() >= {"layers/0/kernel", "layers/1/kernel"}
    assert set(found["kept_layers"]) <= {"head"}
    assert "no bytes" in " ".join(found["notes"])
