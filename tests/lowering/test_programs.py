"""The kinds of program that users write, in every runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from lowering.comparing import RUNTIMES, Suite, floats, ints

NHWC = ("NHWC", "HWIO", "NHWC")


def conv(strides=(1, 1), padding="SAME", **options):
    return lambda x, k: lax.conv_general_dilated(x, k, strides, padding, dimension_numbers=NHWC, **options)


def max_pool(x, padding=((0, 0), (1, 1), (1, 1), (0, 0))):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def recurrence(reverse):
    def step(state, x):
        state = jnp.tanh(state * 0.9 + x)
        return state, (state, state.argmax())

    return lambda xs: lax.scan(step, jnp.zeros(xs.shape[1:]), xs, reverse=reverse)


def collatz_length(n):
    step = lambda state: (jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1)  # noqa: E731
    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def on_one_device(x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
    return lax.with_sharding_constraint(x * 2, jax.NamedSharding(mesh, jax.P("data")))


def byte_products(a, b):
    a, b = (abs(x * 200).astype(np.int8) for x in (a, b))
    return jnp.dot(a, b, preferred_element_type=np.int32), lax.mul(a, a, out_dtype=np.int32)


def sample(seed, logits):
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed[0]), 3))
    return jax.random.categorical(keys[0], logits), jax.random.normal(keys[1], (5,))


INDEXING = {
    "one_per_row": (lambda x, i: x[jnp.arange(4), i], floats(4, 6, 2), ints(5, 0, 3, 3)),
    "from_the_end": (lambda x, i: x[:, i], floats(2, 7), ints(-7, -1, 2)),
    "out_of_range": (lambda x, i: (x[i], jnp.take(x, i, 0)), floats(4, 2), ints(-9, 1, 4, 2**31 - 1)),
    "crops": (lambda x, at: jax.vmap(lambda i: lax.dynamic_slice(x, (i, 1), (3, 2)))(at), floats(6, 4), ints(0, 2, 9)),
    "cache": (lambda c, new, i: lax.dynamic_update_slice(c, new, (0, i[0])), floats(2, 8), floats(2, 3), ints(6)),
    "histogram": (lambda i, w: jnp.zeros(4).at[i].add(w), ints(2, 0, 2, 7, 2), floats(5)),
    "segment_max": (lambda x, i: jax.ops.segment_max(x, i, 4), floats(6, 2), ints(3, 0, 3, 1, 3, 0)),
    "apply": (lambda x, i: x.at[i].apply(jnp.sin), floats(4), ints(1, 3, 1)),
    "lookup_gradient": (jax.grad(lambda t, i: (t[i] ** 3).sum()), floats(5, 2), ints(4, 4, 0)),
    "search": (lambda x, v: (jnp.searchsorted(jnp.sort(x), v), jnp.nonzero(v > 0, size=4)), floats(9), floats(5)),
    "nothing": (lambda x: (x[:0].sum(0), x[:0].T @ x[:0], jnp.pad(x[:0], 1), x.at[:0].set(1)), floats(3, 2)),
    "complex_update": (lambda x, i: abs((x + 1j).at[i].add(2j).at[0].set(3)[i - 1]), floats(4), ints(1, 1, 3)),
    "rank_8": (lambda x: x.reshape((2,) * 8).transpose(7, 0, 5, 2, 3, 6, 1, 4).reshape(4, 64), floats(16, 16)),
}
LAYERS = {
    "sum_pool": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"), floats(2, 5, 4, 3)),
    "negative_max_pool": (lambda x: max_pool(-1 - x * x), floats(1, 6, 6, 3)),
    "pool_gradient": (jax.grad(lambda x: (max_pool(x.round()) ** 2).sum() + max_pool(x).sum()), floats(2, 6, 5, 2)),
    "volume_pool": (lambda x: lax.reduce_window(x, jnp.inf, lax.min, (2, 2, 3), (2, 1, 2), "SAME"), floats(5, 4, 6)),
    "grouped": (conv(feature_group_count=3), floats(1, 5, 5, 6), floats(2, 3, 2, 9)),
    "dilated_depthwise": (conv(feature_group_count=2, rhs_dilation=(2, 3)), floats(2, 7, 8, 2), floats(3, 2, 1, 4)),
    "transposed": (lambda x, k: lax.conv_transpose(x, k, (2, 3), "SAME"), floats(2, 3, 4, 2), floats(4, 3, 2, 3)),
    "conv_gradients": (
        jax.grad(lambda x, k: jnp.sin(conv((2, 2), feature_group_count=2)(x, k)).sum(), (0, 1)),
        *(floats(2, 6, 5, 4), floats(3, 3, 2, 2)),
    ),
    "saliency": (jax.grad(lambda x, w: jax.nn.softplus(jax.nn.relu(x @ w)).sum()), floats(3, 5), floats(5, 2)),
    "gelu": (lambda x: jax.nn.gelu(3 * x, approximate=False), floats(3, 7)),
    "causal": (lambda x: jax.nn.softmax(jnp.where(jnp.tri(5, dtype=bool), x, -jnp.inf)), floats(2, 5, 5)),
    "enlarged": (lambda x: jax.image.resize(x, (2, 7, 10, 3), "bilinear"), floats(2, 3, 5, 3)),
    "resized": (lambda x: [jax.image.resize(x, (1, 8, 3, 2), m) for m in ("nearest", "linear")], floats(1, 4, 5, 2)),
    "quantized": (byte_products, floats(2, 600), floats(600, 3)),
    "soft_pool": (lambda x: lax.reduce_window(x, -jnp.inf, jnp.logaddexp, (1, 3), (1, 2), "SAME"), floats(2, 7)),
    "experts": (lax.ragged_dot, floats(6, 3), floats(3, 3, 2), ints(2, 0, 3)),
    "custom_gradient": (jax.grad(lambda x: jax.checkpoint(lambda x: clipped_gradient(x) ** 2)(x).sum()), floats(5)),
    "sharded": (on_one_device, floats(4)),
    "rounded_weights": (lambda x, w: x @ w.astype(jnp.bfloat16).astype(jnp.float32), floats(2, 3), floats(3, 4)),
}
CONTROL = {
    "switch": (
        lambda i, x: [lax.switch(j, [jnp.exp, jnp.abs, jnp.sin, jnp.negative], x) for j in i],
        *(ints(-3, 1, 2, 8), floats(3)),
    ),
    "short_scan": (recurrence(reverse=True), floats(4, 3)),
    "long_scan": (recurrence(reverse=False), floats(75, 3)),
    "long_reverse_scan": (recurrence(reverse=True), floats(37, 2)),
    "scan_gradient": (jax.grad(lambda xs: recurrence(False)(xs)[1][0].sum()), floats(20, 2)),
    "loop": (lambda n: collatz_length(n[0]), ints(7)),
    "batched_loop": (jax.vmap(collatz_length), ints(1, 6, 3)),
    "branch_in_loop": (lambda x: lax.fori_loop(0, 12, lambda i, x: lax.cond(i % 3, jnp.cos, jnp.sin, x), x), floats(2)),
}
SIGNALS = {
    "best": (lambda x: lax.top_k(x, 4), floats(3, 11)),
    "order": (lambda x: (jnp.argsort(x, 0), jnp.argsort(x, descending=True)), floats(7, 3).round()),
    "running": (lambda x: (x.cumsum(0), x.cumprod(1), lax.cummax(x, 1, reverse=True)), floats(3, 6)),
    "spectrum": (lambda x: abs(jnp.fft.rfft(x)), floats(2, 400)),
    "prime_spectrum": (lambda x: jnp.fft.fft(x).imag, floats(67)),
    "filtered": (lambda x, k: jnp.fft.irfft2(jnp.fft.rfft2(x) * jnp.fft.rfft2(k), x.shape), floats(6, 5), floats(6, 5)),
    "phases": (lambda x: jnp.angle(jnp.sqrt(jnp.exp(1j * x) / (2 + 1j * x[::-1])).sum(0)), floats(3, 4)),
    "fixed_noise": (lambda x: x + jax.random.normal(jax.random.key(7), x.shape), floats(3, 4)),
    "sampling": (sample, ints(42), floats(4, 6)),
    "solve": (lambda a, b: (jnp.linalg.solve(a, b), jnp.linalg.slogdet(a)), floats(4, 4), floats(4, 2)),
    "iterative_solve": (lambda a: jax.scipy.sparse.linalg.cg(a @ a.T + jnp.eye(3), a[0])[0], floats(3, 3)),
    "factors": (lambda a: (jnp.linalg.cholesky(a.T @ a), jnp.linalg.qr(a)), floats(5, 3)),
}
SUITES = {name: suite for suite in map(Suite, (INDEXING, LAYERS, CONTROL, SIGNALS)) for name in suite.cases}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("name", SUITES)
def test_matches_jax(name, runtime):
    SUITES[name].check(name, runtime)
