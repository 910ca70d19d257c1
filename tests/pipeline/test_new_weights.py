"""A new checkpoint reuses the frozen and optimized program, whatever its values are."""

import numpy as np
import pytest
import support

from coldchain.flows.release import release_file
from coldchain.graph import ops, parameters
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model
from coldchain.workers.pool import WorkerPool

pytestmark = pytest.mark.usefixtures("warm_workers")

MODEL = """
import jax.numpy as jnp

def model(w, x):
    for _ in range(int(w["repeats"].shape[0])):
        x = jnp.tanh(x @ w["first"] * w["scale"] + w["shift"]) @ w["second"] / w["divisor"]
    return jnp.minimum(x * w["gain"] + x[:, :1], w["ceiling"])
"""
CONFIG = """
name: nightly
source: {checkpoint: weights.npz, model: "model.py:model"}
inputs: {x: {shape: [2, 130]}}
targets: {phone: {format: tflite}, web: {format: tfjs, backends: [wasm]}}
publish: {to: releases}
"""
X = np.random.default_rng(1).standard_normal((2, 130), np.float32)


def weights(seed):
    rng = np.random.default_rng(seed)
    shapes = {"first": (130, 130), "second": (130, 130), "repeats": (1,)}
    shapes |= dict.fromkeys(("scale", "shift", "gain", "divisor", "ceiling"), (130,))
    found = {name: rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}
    return found | {"divisor": found["divisor"] + 2, "ceiling": found["ceiling"] + 1}


def plain():
    """Every value that a pass might take for a chance to simplify."""
    w, ones = weights(0), np.ones(130, np.float32)
    neutral = {"scale": ones, "divisor": ones, "shift": 0 * ones, "gain": 0 * ones, "ceiling": np.inf * ones}
    return w | neutral | {"second": w["first"]}


def release(folder, w):
    (folder / "model.py").write_text(MODEL)
    (folder / "nightly.yaml").write_text(CONFIG)
    np.savez(folder / "weights.npz", **w)
    outcome = release_file(str(folder / "nightly.yaml"), (), (), "nothing", True)
    assert outcome.status in ("released", "unchanged"), outcome.error
    want = X
    for _ in w["repeats"]:
        want = np.tanh(want @ w["first"] * w["scale"] + w["shift"]) @ w["second"] / w["divisor"]
    want = np.minimum(want * w["gain"] + want[:, :1], w["ceiling"])
    for runtime, target in (("litert", "phone"), ("wasm", "web")):
        support.started(runtime).load(folder / "releases/nightly" / outcome.release / target)
        np.testing.assert_allclose(
            support.started(runtime).call(DEFAULT_ENTRY, {"x": X}).outputs["output"], want, atol=1e-5
        )
    return outcome


def test_weights_that_are_zero_one_infinite_or_equal_leave_no_mark_on_the_program(tmp_path, monkeypatch):
    release(tmp_path, plain())
    borrow, kinds = WorkerPool.borrow, set()
    monkeypatch.setattr(
        WorkerPool, "borrow", lambda self, kind, *a, **k: kinds.add(kind) or borrow(self, kind, *a, **k)
    )
    for w in (weights(1), weights(2) | {name: plain()[name] for name in ("scale", "gain", "ceiling")}):
        assert [ended.cached for ended in release(tmp_path, w).stages if ended.stage == "freeze"] == [True]
    assert "jax" in kinds
    assert "tensorflow" not in kinds


def test_a_checkpoint_that_steers_the_code_is_another_program(tmp_path):
    release(tmp_path, weights(0))
    again = release(tmp_path, weights(0) | {"repeats": np.zeros(3, np.float32)})
    assert [ended.cached for ended in again.stages if ended.stage == "freeze"] == [False]


def test_a_weight_that_decides_an_index_is_part_of_the_program():
    x, scale, start = (
        ops.placeholder("float32", (8,)),
        ops.variable(np.float32(2), "scale"),
        ops.variable(np.float32(3), "start"),
    )
    y = ops.mul(ops.slice_(x, [ops.cast(start, "int32")], [2]), scale)
    assert parameters.of(Model({DEFAULT_ENTRY: Graph({"x": x}, {"y": y})})) == [scale.node]


def test_a_weight_that_entry_points_share_is_taken_out_once():
    scale = ops.variable(np.float32(2), "scale")
    inputs = [ops.placeholder("float32", (8,)) for _ in range(2)]
    model = Model({str(at): Graph({"x": x}, {"y": ops.mul(x, scale)}) for at, x in enumerate(inputs)})
    taken = parameters.take(model)
    assert parameters.is_hidden(scale.node)
    parameters.bind(model, taken)
    assert (scale.op, scale.node.attrs["value"]) == ("Const", 2)
