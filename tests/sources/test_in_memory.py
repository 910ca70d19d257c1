import json
import subprocess
import sys
import threading

import numpy as np
import pytest

from coldchain.core.errors import ColdchainError
from coldchain.sources import in_memory

NOTEBOOK = """
import sys, pathlib, jax, jax.numpy as jnp, numpy as np, flax.linen as nn, flax.struct
from flax import nnx
from coldchain.sources import in_memory
from helper import doubled

@flax.struct.dataclass
class State:
    layers: tuple
    key: jax.Array
    name: str = flax.struct.field(pytree_node=False)

def function(state, x):
    assert type(state) is State and state.name == "run" and list(state.layers[1]) == ["z", "a"]
    return doubled(x @ state.layers[0]) * state.layers[1]["z"] + state.layers[1]["a"] + jax.random.normal(state.key)

class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return doubled(nn.Dense(2)(x))

class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.layer, self.drop = nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.layer(x))

x = np.float32([[1, 2, 3]])
state = State((np.arange(6.0).reshape(2, 3).T, {"z": jnp.bfloat16(3), "a": 0.5}), jax.random.key(3), "run")
variables, built = Linen().init(jax.random.key(0), x), Nnx(nnx.Rngs(0))
for name, model, weights, want in [
    ("function", function, state, function(state, x)),
    ("weightless", jax.jit(lambda x: doubled(x)), None, 2 * x),
    ("linen", Linen(), variables, Linen().apply(variables, x)),
    ("apply", Linen().apply, variables, Linen().apply(variables, x)),
    ("nnx", built, None, built.layer(x)),
]:
    source = in_memory.write(model, weights, pathlib.Path(name))
    pathlib.Path(f"{name}.json").write_text(source.model_dump_json(exclude_defaults=True))
    np.save(name, want)
"""


def test_models_that_exist_only_in_another_process(project, tmp_path):
    (tmp_path / "helper.py").write_text("def doubled(x): return 2 * x")
    subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, check=True, timeout=300)
    (tmp_path / "helper.py").unlink()
    for name in ("function", "weightless", "linen", "apply", "nnx"):
        source = json.loads((tmp_path / f"{name}.json").read_text())
        project.trace(source, inputs={"x": {"shape": [1, 3]}}, examples=project.examples(x=[[1, 2, 3]]))
        np.testing.assert_allclose(project.answers()[0][1]["output"], np.load(tmp_path / f"{name}.npy"), rtol=1e-5)


def test_what_cannot_be_sent_is_named(tmp_path):
    lock = threading.Lock()
    with pytest.raises(ColdchainError, match=r"cannot be sent.*lock"):
        in_memory.write(lambda x: lock and x, None, tmp_path)
