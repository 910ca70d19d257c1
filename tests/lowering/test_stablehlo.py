"""A program that is exported and read back gives what it gave."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from coldchain.core.records import TensorSpec
from coldchain.sources.jax import exports
from coldchain.sources.jax.lowering import check, compat

RANDOM = np.random.default_rng(0)
W, X = RANDOM.standard_normal((4, 4), "f"), RANDOM.standard_normal((2, 8, 4), "f")
TABLE = np.arange(800).reshape(200, 4)


def convolved(x):
    kernel = np.stack([W, -W, W.T])
    return lax.conv_general_dilated(x, kernel, (3,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


PROGRAMS = {
    "windows": lambda x: (
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 1), (1, 3, 1), "SAME").argmax(1),
        lax.cummax(x, 1, reverse=True),
        convolved(x),
    ),
    "indexing": lambda x: (
        x[:, 1::2],
        x.at[0, (x[0, 0] > 0).astype(int)].add(2.0),
        lax.dynamic_slice_in_dim(x, x[0, 0].argmax(), 2, 1),
        jnp.pad(x, 1) * (x.shape[1] % 5),
        jnp.argsort(-x, 1),
        lax.top_k(x, 2),
    ),
    "control": lambda x: (
        lax.scan(lambda h, row: (jax.nn.sigmoid(h @ W + row), h), x[0], x),
        lax.switch(x[0, 0].argmax(), [jnp.sin, jax.nn.gelu, lax.erf], x),
    ),
    "constants": lambda x: (
        jnp.asarray(TABLE, jnp.bfloat16)[x.argmax(-1)].astype("f"),
        jnp.asarray(TABLE % 3 == 0)[x.argmin(-1)],
        jnp.abs(jnp.fft.rfft(x) * np.array([1j, 2, 3 - 1j], "F")),
        jnp.linalg.solve(x.mT @ x + jnp.eye(4), W[None]),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("shape", [("b", "n", 4), pytest.param(X.shape, marks=pytest.mark.slow)])
def test_an_export_is_read_back(name, shape):
    sizes = jax.export.symbolic_shape(",".join(map(str, shape)), constraints=["n >= 2"] if "n" in shape else [])
    exported = jax.export.export(jax.jit(PROGRAMS[name]), platforms=["tpu", "cpu"])(jax.ShapeDtypeStruct(sizes, "f"))
    spec = TensorSpec(dtype="float32", shape=shape)
    jaxpr, constraints = exports.read(exported.mlir_module_serialized, exported.platforms, [spec])
    assert constraints == (["n >= 2"] if "n" in shape else [])
    check(jaxpr)
    again = jax.export.export(jax.jit(compat.as_function(jaxpr)))(jax.ShapeDtypeStruct(jaxpr.in_avals[0].shape, "f"))
    for got, want in zip(again.call(X), jax.tree.leaves(exported.call(X)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
