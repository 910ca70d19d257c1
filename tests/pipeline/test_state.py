import numpy as np
import pytest
import yaml

from coldchain.config import loading
from coldchain.core.errors import ColdchainError
from coldchain.core.records import Signature, TensorSpec, Traced
from coldchain.flows.release import release_file
from coldchain.sources import answers, examples
from coldchain.store.arrays import read_arrays
from coldchain.store.rollouts import first_rollout

MAIN = "serving_default"


def specs(**shapes):
    whole = ("tokens", "start")
    return {name: TensorSpec(dtype="int32" if name in whole else "float32", shape=x) for name, x in shapes.items()}


def rolled(folder, signatures, model, files, constraints=(), state=None, **options):
    """The examples that a model is judged on, with its state in them. `files` are by entry point."""
    paths = {entry: [] for entry in signatures}
    for entry, arrays in files:
        paths[entry].append(str(folder / f"{entry}{len(paths[entry])}.npz"))
        np.savez(paths[entry][-1], **arrays)
    mapping = {"name": "m", "source": {"saved_model": "."}, "targets": {"web": {"format": "tfjs"}}}
    mapping |= {"entry_points": {entry: {"examples": paths[entry]} for entry in signatures}}
    config = loading.from_mapping(
        mapping | {"state": state or {"h": "new_h"}, "constraints": list(constraints)}, folder
    )
    collected = examples.collect(config, signatures)
    traced = Traced(digest="", signatures=signatures, examples=collected, weight_bytes=0, constraints=constraints)
    reference = answers.reference(traced, lambda example, inputs: model(example.entry, **inputs), lambda *_: {})
    return [each for each in reference.completing(traced).examples if each.origin in ("given", "random")]


def column(found, name, entry=MAIN):
    return [read_arrays(each.inputs)[name].tolist() for each in found if each.entry == entry]


SUM = {MAIN: Signature(inputs=specs(x=(1,), h=(1,)), outputs=specs(new_h=(1,)))}
DECODER = Signature(inputs=specs(tokens=(1, "length"), start=(), h=(8,)), outputs=specs(logits=(1, 50), new_h=(8,)))


def add(_, x, h):
    return {"new_h": h + x}


def decode(_, tokens, start=0, h=None):
    cache = np.zeros(8, "float32") if h is None else h.copy()
    cache[min(start, 8 - tokens.size) :][: tokens.size] = tokens[0]
    return {"logits": np.zeros((1, 50), "float32"), "new_h": cache}


def test_each_file_starts_from_zeros_and_the_longest_goes_on(tmp_path):
    found = rolled(tmp_path, SUM, add, [(MAIN, {"x": [[1.0], [2], [3]]}), (MAIN, {"x": [[10.0], [20]]})])
    states = np.ravel(column(found, "h")).tolist()
    assert states[:8] == [0, 1, 3, 6, 16, 36, 37, 39]
    assert (len(states), states[-2:]) == (34, [0, 10])
    assert [each.step.made_up for each in found[:4]] == [False, False, False, True]


def test_one_state_beside_many_calls_is_the_first(tmp_path):
    found = rolled(tmp_path, SUM, add, [(MAIN, {"x": [[1.0], [2]], "h": [100.0]})])
    assert column(found, "h")[:3] == [[100], [101], [103]]


def test_captured_states_are_used_and_still_rolled_forward(tmp_path):
    found = rolled(tmp_path, SUM, add, [(MAIN, {"x": [[1.0], [2]], "h": [[5.0], [70]]})])
    assert np.ravel(column(found, "h"))[[0, 1, 2, -1]].tolist() == [5, 6, 8, 70]


def test_a_16_bit_state_is_fed_in_its_own_type(tmp_path):
    inputs = specs(x=(1,)) | {"h": TensorSpec(dtype="float16", shape=(1,))}
    found = rolled(tmp_path, {MAIN: Signature(inputs=inputs, outputs=SUM[MAIN].outputs)}, add, [(MAIN, {"x": [0.1]})])
    assert column(found, "h")[1] == [float(np.float16(0.1))]


def test_a_prompt_is_continued_token_by_token_until_the_cache_is_full(tmp_path):
    found = rolled(tmp_path, {MAIN: DECODER}, decode, [(MAIN, {"tokens": [[7, 8, 9]], "start": 0})])
    assert column(found, "start") == [0, 3, 4, 5, 6, 7]
    assert column(found, "h")[-1] == [7, 8, 9, 7, 8, 9, 7, 0]
    assert first_rollout(found).decoding.model_dump() == {
        "entry": MAIN,
        "tokens": "tokens",
        "scores": "logits",
        "position": "start",
    }


def test_the_prompt_entry_point_gives_the_step_its_first_state(tmp_path):
    signatures = {"step": DECODER, "prompt": Signature(inputs=specs(tokens=(1, "length")), outputs=DECODER.outputs)}
    files = [("prompt", {"tokens": [[7, 8, 9]]}), ("step", {"tokens": [[[4]], [[5]]], "start": [3, 4]})]
    found = rolled(tmp_path, signatures, decode, files)
    assert column(found, "h", "step")[:2] == [[7, 8, 9, 0, 0, 0, 0, 0], [7, 8, 9, 4, 0, 0, 0, 0]]


def test_a_growing_state_stops_at_its_constraint(tmp_path):
    def append(_, x, h):
        return {"new_h": np.concatenate([h, x])}

    growing = {MAIN: Signature(inputs=specs(x=(1,), h=("past",)), outputs=specs(new_h=("past + 1",)))}
    found = rolled(tmp_path, growing, append, [(MAIN, {"x": [[1.0], [2]]})], ["past <= 4"])
    assert column(found, "h") == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 1]]
    with pytest.raises(ColdchainError, match="passes the limit `past <= 4`"):
        rolled(tmp_path, growing, append, [(MAIN, {"x": np.ones((6, 1))})], ["past <= 4"])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"hh": "new_h"}, "`hh`, which is no input. Did you mean 'h'"),
        ({"new_h": "h"}, r"Write `state: \{INPUT: OUTPUT\}`"),
        ({"h": "logits"}, r"`h`, float32 \[8\], from the output `logits`, float32 \[1, 50\]"),
    ],
)
def test_a_state_that_cannot_work_is_refused(tmp_path, state, message):
    with pytest.raises(ColdchainError, match=message):
        rolled(tmp_path, {MAIN: DECODER}, decode, [], state=state)


MODEL = """
import jax.numpy as jnp

def step(weights, x, memory):
    # Each step is right to a few parts in 10,000, and every step's error is kept.
    h = memory["h"] @ weights["turn"] + x
    return {"y": h[:, :4], "memory": {"h": h}}
"""


@pytest.mark.usefixtures("warm_workers")
def test_drift_that_no_single_step_shows_stops_a_release(tmp_path):
    generator = np.random.default_rng(0)
    turn = np.linalg.qr(generator.standard_normal((64, 64)))[0].astype("float32")
    x = generator.standard_normal((200, 1, 64)).astype("float32")
    h = np.zeros_like(x)
    for at in range(1, len(x)):
        h[at] = h[at - 1] @ turn + x[at - 1]
    np.savez(tmp_path / "weights.npz", turn=turn)
    np.savez(tmp_path / "examples.npz", x=x)
    np.savez(tmp_path / "captured.npz", x=x, memory_h=h)
    (tmp_path / "model.py").write_text(MODEL)
    half = {"format": "tflite", "quantize": "float16", "max_error": 1e-3, "mixed_precision": False}
    config = {
        "name": "turning",
        "source": {"checkpoint": "weights.npz", "model": "model.py:step"},
        "inputs": {"x": {"shape": [1, 64]}, "memory": {"h": {"shape": [1, 64]}}},
        "examples": "examples.npz",
        "state": {"memory": "memory"},
        "targets": {"exact": {"format": "tflite"}, "half": half},
    }
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(config, sort_keys=False))

    def passed(*overrides):
        outcome = release_file(str(tmp_path / "model.yaml"), overrides, (), "nothing", False)
        return {target.name: target.passed for target in outcome.targets}, outcome.error

    assert passed("state=null", "examples=captured.npz") == ({"exact": True, "half": True}, None)
    targets, error = passed()
    assert targets == {"exact": True, "half": False}
    assert "steps on its own state" in error
