import json

import jax
import numpy as np
import pytest
import support

from coldchain.core.errors import ColdchainError

ROWS = {"x": {"shape": ["batch", 4]}}
X = np.random.default_rng(0).standard_normal((4, 4), "f")

EQUINOX = """
import equinox as eqx

class Net(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    scale: float

    def __init__(self, key, depth=2):
        self.mlp, self.dropout, self.scale = eqx.nn.MLP(4, 2, 8, depth, key=key), eqx.nn.Dropout(), 1.0

    def __call__(self, x, *, key):
        return self.scale * self.dropout(self.mlp(x), key=key)

    def batched(self, rows):
        return jax.vmap(self.mlp)(rows).mean(0)

class Normed(eqx.Module):
    norm: eqx.nn.BatchNorm

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(4, "batch", mode="ema")

    def __call__(self, x, state):
        return self.norm(x, state)
"""

HAIKU = """
import haiku as hk

def forward(x, is_training=False, sizes=(8, 2)):
    return hk.BatchNorm(True, True, 0.5)(hk.nets.MLP(sizes)(x), is_training)

f = hk.transform_with_state(forward)
plain = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP((8, 2))(x)))
many = hk.multi_transform(lambda: (m := hk.Linear(2), {"a": m, "b": lambda x: -m(x)}))
shallow = hk.transform(lambda x: hk.nets.MLP((8,))(x))
"""


@pytest.mark.parametrize("header", [b"", json.dumps({"depth": 2}).encode() + b"\n"])
def test_an_equinox_module_that_takes_one_row_is_mapped(project, header):
    scope = project.define(EQUINOX)
    eqx = scope["eqx"]
    net = eqx.tree_at(lambda net: net.scale, scope["Net"](jax.random.key(1)), 3.0)
    with (project.folder / "net.eqx").open("wb") as file:
        file.write(header)
        eqx.tree_serialise_leaves(file, net)
    source = {"checkpoint": "net.eqx", "model": "models.py:Net"}
    project.trace(source, inputs={"x": {"shape": [4, 4]}})
    project.assert_computes(lambda x: 3 * jax.vmap(net.mlp)(x))
    project.trace(source | {"method": "batched"}, inputs=ROWS)
    project.assert_computes(net.batched)
    with pytest.raises(ColdchainError, match=r"does not fit.*mlp/layers/1/weight is \[8, 8\]"):
        project.trace(source | {"args": {"depth": 1}}, inputs=ROWS)


def test_an_equinox_module_gets_its_saved_state(project):
    scope = project.define(EQUINOX)
    eqx = scope["eqx"]
    net, state = eqx.nn.make_with_state(scope["Normed"])()
    _, state = jax.vmap(net, (0, None), (0, None), "batch")(3 * X + 1, state)
    eqx.tree_serialise_leaves(project.folder / "net.eqx", (net, state))
    project.trace({"checkpoint": "net.eqx", "model": "models.py:Normed"}, inputs=ROWS)
    project.assert_computes(lambda x: jax.vmap(lambda row: eqx.nn.inference_mode(net)(row, state)[0])(x))


@pytest.mark.parametrize("prefixes", [("params/", "state/"), ("", "")])
def test_haiku_with_state_and_slashes_in_an_npz(project, prefixes):
    f = project.define(HAIKU)["f"]
    params, state = f.init(jax.random.key(0), X, True)
    _, state = f.apply(params, state, None, 3 * X, True)
    trees = zip(prefixes, (params, state), strict=True)
    flat = {f"{top}{module}/{name}": x for top, tree in trees for module in tree for name, x in tree[module].items()}
    project.trace({"checkpoint": project.examples("net.npz", **flat)}, inputs=ROWS)
    project.assert_computes(lambda x: f.apply(params, state, None, x)[0])


def test_haiku_refuses_weights_that_are_left_over(project):
    plain = project.define(HAIKU)["plain"]
    params = plain.init(jax.random.key(0), X)
    flat = {f"{module}/{name}": x for module in params for name, x in params[module].items()}
    source = {"checkpoint": project.examples("net.npz", **flat)}
    project.trace(source | {"model": "models.py:plain"}, inputs=ROWS)
    project.assert_computes(lambda x: plain.apply(params, x))
    with pytest.raises(ColdchainError, match="does not use: mlp/~/linear_1/"):
        project.trace(source | {"model": "models.py:shallow"}, inputs=ROWS)


def test_one_of_several_haiku_functions_is_chosen_by_method(project):
    many = project.define(HAIKU)["many"]
    params = many.init(jax.random.key(0), X)
    checkpoint = project.examples("net.npz", **{f"linear/{name}": x for name, x in params["linear"].items()})
    project.trace({"checkpoint": checkpoint, "model": "models.py:many", "method": "b"}, inputs=ROWS)
    project.assert_computes(lambda x: many.apply["b"](params, None, x))


def test_an_equinox_module_is_never_released_with_its_initial_weights(project):
    project.write(EQUINOX + "def build(key):\n    return Net(key)")
    with pytest.raises(ColdchainError, match="there is no checkpoint"):
        project.trace({"model": "models.py:build", "args": {}}, inputs=ROWS)


def export(project, function, platform, *specs):
    serialized = jax.export.export(jax.jit(function), platforms=[platform])(*specs).serialize()
    (project.folder / "exported.bin").write_bytes(serialized)


def test_a_jax_export_brings_its_inputs_and_constraints(project):
    def function(batch):
        return {"y": batch["x"].reshape(-1, 2, 4).sum(1) * batch["scale"][:, None]}

    (n,) = jax.export.symbolic_shape("n", constraints=["n <= 20"])
    specs = {"x": jax.ShapeDtypeStruct((2 * n, 4), "float32"), "scale": jax.ShapeDtypeStruct((n,), "float32")}
    export(project, function, "cuda", specs)
    call = {"x": np.tile(X, (2, 1)), "scale": X[0]}
    project.write("def calls():\n    yield {'x': np.arange(32.0).reshape(8, 4), 'scale': np.arange(4.0)}")
    traced = project.trace({"model": None, "jax_export": "exported.bin"}, examples="models.py:calls")
    assert traced.constraints == ["axis_0_of_x == 2*n", "n <= 20"]
    for inputs, outputs in project.answers():
        np.testing.assert_allclose(outputs["y"], function(inputs)["y"], atol=1e-6)
    np.testing.assert_allclose(
        support.run_model(project.convert(), call, "litert")["y"], function(call)["y"], atol=1e-6
    )


def test_a_function_may_call_an_export_with_a_checkpoint(project):
    (batch,) = jax.export.symbolic_shape("batch", constraints=["batch <= 64"])
    export(project, lambda w, x: x @ w["w"], "cpu", {"w": X}, jax.ShapeDtypeStruct((batch, 4), "float32"))
    file = str(project.folder / "exported.bin")
    project.write(f"import pathlib\nf = jax.export.deserialize(bytearray(pathlib.Path({file!r}).read_bytes())).call")
    assert project.trace({"checkpoint": project.examples("w.npz", w=X)}, inputs=ROWS).constraints == ["batch <= 64"]
    np.testing.assert_allclose(support.run_model(project.convert(), {"x": X}, "litert")["output"], X @ X, atol=1e-5)
