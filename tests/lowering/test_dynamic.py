"""One model, called at several sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from lowering.comparing import RUNTIMES, Dynamic, Suite, floats, ints

IMAGE, SEQUENCE = Dynamic("b, h, w, 2"), Dynamic("b, n, 4")
NHWC = ("NHWC", "HWIO", "NHWC")
KERNEL = floats(3, 3, 2, 2)


def attention(x):
    heads = x.reshape(*x.shape[:2], 2, 2) + jnp.arange(x.shape[1])[:, None, None] / x.shape[1]
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)


def recurrent(x):
    step = lambda state, row: (jnp.tanh(state + row) / x.shape[0],) * 2  # noqa: E731
    return lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=True)


def pool(x, initial, combine, padding):
    return lax.reduce_window(x, initial, combine, (1, 3, 3, 1), (1, 2, 2, 1), padding)


IMAGES = {
    "strided": (
        lambda x: [lax.conv_general_dilated(x, KERNEL, (2, 2), p, None, None, NHWC) for p in ("SAME", [(1, 1)] * 2)],
        IMAGE,
    ),
    "transposed": (lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "SAME"), IMAGE),
    "pools": (
        lambda x: (pool(x, -jnp.inf, lax.max, "SAME"), pool(x, 0.0, lax.add, "SAME"), pool(x, 0.0, lax.add, "VALID")),
        IMAGE,
    ),
    "pool_gradient": (jax.grad(lambda x: jnp.sin(pool(x, -jnp.inf, lax.max, "VALID")).sum()), IMAGE),
    "doubled": (
        lambda x: [
            jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], 2), m) for m in ("nearest", "bilinear")
        ],
        IMAGE,
    ),
    "to_fixed_size": (lambda x: jax.image.resize(x, (x.shape[0], 4, 4, 2), "bilinear"), IMAGE),
    "flattened": (lambda x: (x.reshape(x.shape[0], -1), x.mean((1, 2)), x[:, ::2, 1:-1]), IMAGE),
    "cropped": (lambda x: jnp.sort(x[:, 1:-1, 2:] @ KERNEL[0, 0]).at[:, 0].add(1), IMAGE),
    "multiple": (lambda x: x.reshape(-1, 4).sum(1) * x.shape[0], Dynamic("4 * n")),
}
SEQUENCES = {
    "attention": (attention, SEQUENCE),
    "recurrent": (recurrent, SEQUENCE),
    "branch": (lambda x: lax.cond(x.sum() > 0, lambda: x * x.shape[1], lambda: jnp.ones_like(x)), SEQUENCE),
    "last": (lambda x, i: (x[:, -1], jnp.take(x, i, 1), x.at[:, i].set(0), x.at[:, i].max(1)), SEQUENCE, ints(0, 8, 0)),
    "ordered": (lambda x: (jnp.argsort(x, 1), lax.cummax(x, 1), x.argmax(1), jnp.roll(x, 2, 1)), SEQUENCE),
    "appended": (lambda old, new: jnp.pad(jnp.concatenate([old, new], 1), 1), Dynamic("b, n + h"), Dynamic("b, n")),
    "positions": (lambda x: x + lax.dynamic_slice_in_dim(np.float32(floats(300, 4)), 0, x.shape[1]), SEQUENCE),
    "spectrum": (lambda x: abs(jnp.fft.rfft(x, axis=1)), SEQUENCE),
    "noise": (lambda x: x + jax.random.uniform(jax.random.key(1), x.shape), SEQUENCE),
}
SIZES = [{"b": 1, "n": 3, "h": 5, "w": 8}, {"b": 3, "n": 19, "h": 6, "w": 7}]
CONSTRAINTS = ("h >= 4", "w >= 4", "n >= 2", "n <= 300")
SUITES = {
    name: suite for suite in (Suite(cases, SIZES, CONSTRAINTS) for cases in (IMAGES, SEQUENCES)) for name in suite.cases
}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", SUITES)
def test_matches_jax_at_each_size(name, runtime):
    SUITES[name].check(name, runtime)
