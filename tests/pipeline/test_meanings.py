"""Models whose damage one norm over the output would hide are released sound, or stopped."""

import json

import numpy as np
import pytest
import support

from coldchain.flows.release import release_file

pytestmark = pytest.mark.usefixtures("warm_workers")

MODEL = """
import jax, jax.numpy as jnp, numpy as np

rng = np.random.default_rng(3)
FIRST, LAST = (np.float32(rng.standard_normal((48, 48)) / 7) for _ in range(2))
UNEVEN = np.vstack([LAST, np.full((1, 48), 20, np.float32)])  # its last row meets only zeros

def body(x):
    return jnp.tanh(x @ FIRST)

def fragile(x):
    return jnp.pad(body(x), ((0, 0), (0, 0), (0, 1))) @ UNEVEN

def pressure(x):
    return 1013 + body(x) @ LAST

def masked(x):
    return jnp.where(jnp.arange(48) % 9 > 0, fragile(x), -1e9)

def ids(x):
    return 50_000 + fragile(x).argmax(-1)

def residue(x):
    y = body(x)
    return jnp.concatenate([y, (y - y.mean(-1, keepdims=True)).mean(-1, keepdims=True)], -1)

def nothing(x):
    return body(x) * np.float32("nan")
"""
UNSEEN = np.random.default_rng(5).standard_normal((1, 40, 48), np.float32)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    np.savez(tmp_path / "examples.npz", x=np.random.default_rng(4).standard_normal((8, 40, 48), np.float32))

    def run(function, meanings=None, **target):
        config = {
            "name": "m",
            "source": {"model": f"model.py:{function}"},
            "inputs": {"x": {"shape": [1, 40, 48]}},
            "examples": "examples.npz",
            "meanings": meanings,
            "targets": {"phone": {"format": "tflite", **target}},
            "publish": {"to": "releases"},
        }
        (tmp_path / "m.yaml").write_text(json.dumps(config))
        return release_file(str(tmp_path / "m.yaml"), [], (), "nothing", True)

    return run


@pytest.mark.parametrize(("function", "meaning"), [("masked", "logits"), ("ids", "ids")])
def test_the_search_repairs_what_a_norm_would_not_see(run, tmp_path, function, meaning):
    outcome = run(function, quantize="dynamic")
    assert outcome.status == "released", outcome.error
    assert outcome.targets[0].outputs[0].meaning == meaning
    runtime, source = support.started("litert"), {}
    runtime.load(tmp_path / "releases/m" / outcome.release / "phone")
    exec(MODEL, source)
    got, want = runtime.call("serving_default", {"x": UNSEEN}).outputs["output"], source[function](UNSEEN)
    assert np.mean(got == want if meaning == "ids" else got.argmax(-1) == want.argmax(-1)) >= 0.9


def test_an_offset_does_not_excuse_integer_outputs(run):
    assert "of what it varies by" in run("pressure", quantize="int8", integer_io=True).error


def test_a_target_is_judged_by_what_it_sets(run):
    options = {"quantize": "dynamic", "mixed_precision": False}
    loose = run("fragile", max_kl=5, **options)
    assert (loose.status, loose.targets[0].outputs[0].meaning) == ("released", "logits")
    assert loose.targets[0].error > 0.05
    assert "over max_kl of 1e-06" in run("fragile", max_kl=1e-6, **options).error
    assert "max_kl needs an output" in run("fragile", {"output": "values"}, max_kl=5, **options).error
    assert "Choose from output" in run("fragile", {"logits": "logits"}).error


def test_a_channel_of_nothing_but_rounding_raises_no_alarm(run):
    outcome = run("residue")
    assert outcome.status == "released", outcome.error


def test_a_source_that_gives_nan_is_stopped(run):
    assert "The source model gives NaN" in run("nothing", max_error=100).error
