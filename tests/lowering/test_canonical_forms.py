"""Every spelling of a layer ends as the same ops, and gives its own answers in every runtime."""

from collections import Counter
from functools import cache, partial
from operator import attrgetter

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from flax import nnx
from jax import lax
from lowering.comparing import RUNTIMES, Dynamic, Suite, floats, graph_of

from coldchain.graph import constants
from coldchain.graph.ir import DEFAULT_ENTRY, Model

X, GAIN, BIAS = floats(2, 5, 8), floats(8), floats(8, seed=1)
AWKWARD = X.copy()
AWKWARD[0, :4, :2] = [[np.inf, 1], [-np.inf, 2], [np.nan, 3], [1e30, -1e30]]
AWKWARD[1, 0] = -np.inf
MASK = np.tri(5, 8, -1, bool)  # its first row is empty
Q, K, V = floats(2, 5, 6, 4), floats(2, 7, 2, 4, seed=1), floats(2, 7, 2, 4, seed=2)
PAST = np.tri(5, 7, 2, bool)
COS, SIN = floats(5, 1, 2, seed=3), floats(5, 1, 2, seed=4)


def shifted_exp(x):
    return jnp.exp(x - x.max(-1)[..., None])


def centred(x):
    return x - x.mean(-1, keepdims=True)


def linen(module, **params):
    return partial(module.apply, {"params": params})


def from_nnx(layer, **params):
    def apply(x):
        module = layer(8, rngs=nnx.Rngs(0))
        for name, value in params.items():
            getattr(module, name)[...] = value
        return module(x)

    return apply


def from_equinox(layer, **params):
    for name, value in params.items():
        layer = eqx.tree_at(attrgetter(name), layer, value)
    return jax.vmap(jax.vmap(layer))


def keras_layer_norm(x):
    scale = lax.rsqrt(x.var(-1, keepdims=True) + 1e-6) * GAIN
    return x * scale + (BIAS - x.mean(-1, keepdims=True) * scale)


def by_einsum(q, k, v, mask, repeat=lambda x: jnp.repeat(x, 3, 2)):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, repeat(k)) / 2
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask, scores, -1e30)), repeat(v))


def by_matmul(q, k, v, mask):
    def repeated(x):
        batch, heads, length, depth = x.shape
        return jnp.broadcast_to(x[:, :, None], (batch, heads, 3, length, depth)).reshape(batch, -1, length, depth)

    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return (jax.nn.softmax(jnp.where(mask, q @ repeated(k).mT * 0.5, -jnp.inf)) @ repeated(v)).swapaxes(1, 2)


def by_groups(q, k, v, mask):
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(*q.shape[:2], 2, 3, 4), k) * 0.5
    return jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(jnp.where(mask, scores, -1e30)), v).reshape(q.shape)


def head_by_head(q, k, v, mask):
    """As Equinox maps one head's attention."""

    def head(q, k, v):
        return jnp.einsum("sS,Sd->sd", jax.nn.softmax(jnp.where(mask, jnp.einsum("sd,Sd->sS", q / 2, k), -1e30)), v)

    return jax.vmap(jax.vmap(head, 1, 1))(q, jnp.repeat(k, 3, 2), jnp.repeat(v, 3, 2))


def turned_halves(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def rotate_half(x, cos, sin):
    cos, sin = (jnp.concatenate([table, table], -1) for table in (cos, sin))
    return x * cos + jnp.concatenate([-x[..., 2:], x[..., :2]], -1) * sin


def turned_pairs(x, cos, sin, split=lambda x: (x[..., ::2], x[..., 1::2])):
    a, b = split(x)
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def turned_complex(x, cos, sin):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    turned = lax.complex(pairs[..., 0], pairs[..., 1]) * lax.complex(cos, sin)
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape)


def inner(x):
    return np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)


FAMILIES = {
    "softmax": (
        [AWKWARD],
        jax.nn.softmax,
        lambda x: shifted_exp(x) / shifted_exp(x).sum(-1, keepdims=True),
        lambda x: (1 / shifted_exp(x).sum(-1))[..., None] * shifted_exp(x),
        jax.vmap(jax.vmap(jax.nn.softmax)),
        jax.vmap(jax.nn.softmax, 1, 1),
        lambda x: jax.vmap(jax.nn.softmax, 1, 2)(x[:, None]),
        lambda x: jax.nn.softmax(x, 1),
        lambda x: jnp.exp(jax.nn.log_softmax(x)),
    ),
    "log_softmax": ([X], jax.nn.log_softmax, lambda x: jax.nn.log_softmax(x, 1)),
    "masked_softmax": (
        [AWKWARD, MASK],
        lambda x, mask: jnp.where(mask, jax.nn.softmax(jnp.where(mask, x, -jnp.inf)), 0),
        lambda x, mask: jax.nn.softmax(x, where=mask),
    ),
    "layer_norm": (
        [X],
        linen(nn.LayerNorm(use_fast_variance=False), scale=GAIN, bias=BIAS),
        from_nnx(partial(nnx.LayerNorm, use_fast_variance=False), scale=GAIN, bias=BIAS),
        lambda x: centred(x) / jnp.sqrt((centred(x) ** 2).mean(-1, keepdims=True) + 1e-6) * GAIN + BIAS,
        lambda x: GAIN * centred(x) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6) + BIAS,
        jax.vmap(jax.vmap(lambda x: GAIN * ((x - x.mean()) * lax.rsqrt(x.var() + 1e-6)) + BIAS)),
        keras_layer_norm,
        from_equinox(eqx.nn.LayerNorm(8), weight=GAIN, bias=BIAS),
    ),
    "rms_norm": (
        [X],
        linen(nn.RMSNorm(), scale=GAIN),
        from_nnx(nnx.RMSNorm, scale=GAIN),
        from_equinox(eqx.nn.RMSNorm(8, use_bias=False), weight=GAIN),
        lambda x: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * GAIN,
        lambda x: GAIN * x / jnp.sqrt((x**2.0).sum(-1, keepdims=True) * (1 / 8) + 1e-6),
        lambda x: x * ((x**2).mean(-1, keepdims=True) + 1e-6) ** -0.5 * GAIN,
        lambda x: x * (1 / jnp.sqrt((x**2).mean(-1) + 1e-6))[..., None] * GAIN,
    ),
    "gelu": (
        [AWKWARD],
        partial(jax.nn.gelu, approximate=False),
        lambda x: x * 0.5 * (1 + lax.erf(x / np.sqrt(2))),
        lambda x: x * (lax.erf(x * 0.70710678) + 1) / 2,
    ),
    "tanh_gelu": (
        [AWKWARD],
        jax.nn.gelu,
        lambda x: 0.5 * x * (1 + jnp.tanh(inner(x))),
        lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
        lambda x: x * jax.nn.sigmoid(2 * inner(x)),
    ),
    "rotary": ([Q, COS, SIN], turned_halves, rotate_half),
    "rotary_pairs": (
        [Q, COS, SIN],
        turned_pairs,
        partial(turned_pairs, split=lambda x: jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)),
        turned_complex,
    ),
    "attention": (
        [Q, K, V, PAST],
        lambda q, k, v, mask: jax.nn.dot_product_attention(q, k, v, mask=mask[None, None]),
        lambda q, k, v, mask: nn.dot_product_attention(
            q, *(jnp.repeat(x, 3, 2) for x in (k, v)), mask=mask[None, None]
        ),
        lambda q, k, v, mask: nnx.dot_product_attention(q, k, v, mask=mask[None, None]),
        by_einsum,
        partial(by_einsum, repeat=lambda x: x[:, :, np.arange(6) // 3]),
        by_matmul,
        by_groups,
        head_by_head,
    ),
}
CASES = {
    f"{family}_{number}": (spelling, *inputs)
    for family, (inputs, *spellings) in FAMILIES.items()
    for number, spelling in enumerate(spellings)
}
for number, spelling in enumerate(FAMILIES["attention"][1:]):
    CASES[f"dynamic_attention_{number}"] = (
        lambda q, k, spelling=spelling: spelling(q, k, -k, jnp.tri(q.shape[1], dtype=bool)),
        Dynamic("b, t, 6, 4"),
        Dynamic("b, t, 2, 4"),
    )
ODD = {"tiled_heads": (partial(by_einsum, repeat=lambda x: jnp.tile(x, (1, 1, 3, 1))), Q, K, V, PAST)}
TABLE = floats(8, 3)
ODD |= {
    "looked_up": (lambda x: jnp.take(TABLE, x.clip(0, 7), 0), np.arange(-9, 11, dtype=np.int32)),
    "out_of_range": (lambda x: jnp.take(TABLE, x.clip(-1, 8), 0), np.arange(-9, 11, dtype=np.int32)),
    "weights_first": (jax.vmap(lambda x: TABLE.T @ x + BIAS[:3]), X[0]),
    "weights_first_twice": (jax.vmap(jax.vmap(lambda x: TABLE.T @ x + BIAS[:3])), Dynamic("b, t, 8")),
}
SUITE = Suite(CASES | ODD, sizes=[{"b": 1, "t": 3}, {"b": 2, "t": 1}])


@cache
def running(name):
    model = support.optimized(Model({DEFAULT_ENTRY: graph_of(*SUITE.cases[name])}))
    return constants.split(model.entries[DEFAULT_ENTRY])[0]


def arithmetic(name):
    """The ops that compute from the first input."""
    reached = {running(name)[0]}
    for node in running(name):
        if any(x.node in reached for x in node.inputs) and node.op != "Shape":
            reached.add(node)
    return Counter(node.op for node in reached if node.op not in ("Placeholder", "Reshape", "Transpose"))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_each_spelling_keeps_its_answers(runtime):
    for name in SUITE.cases:
        SUITE.check(name, runtime)


FORMS = {
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
    "masked_softmax": "SelectV2 Softmax SelectV2",
    "layer_norm": "Mean Sub Square Mean AddV2 Rsqrt Mul Mul AddV2",
    "rms_norm": "Square Mean AddV2 Rsqrt Mul Mul",
    "gelu": "Mul Erf Mul AddV2 Mul",
    "tanh_gelu": "Square Mul AddV2 Mul Sigmoid Mul",
    "rotary": "Slice Slice ConcatV2 Mul Mul AddV2",
    "rotary_pairs": "Slice Slice ConcatV2 Mul Mul AddV2",
}


@pytest.mark.parametrize("name", [name for name in CASES if "attention" not in name])
def test_each_spelling_ends_in_one_form(name):
    assert arithmetic(name) == Counter(FORMS[name.rpartition("_")[0]].split())


@pytest.mark.parametrize("name", [name for name in CASES if "attention" in name])
def test_attention_is_two_products_and_a_softmax_with_no_copy_of_keys(name):
    counts = Counter(node.op for node in running(name) if node.output.dtype == "float32")
    assert (counts["BatchMatMulV2"], counts["Softmax"], counts["SelectV2"]) == (2, 1, 1)
    assert not counts.keys() & {"BroadcastTo", "Tile", "GatherV2", "Exp"}
    assert counts["Transpose"] == 4
    assert all(node.output.shape[1] == 2 for node in running(name) if node.op == "BatchMatMulV2")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: shifted_exp(x) / shifted_exp(x).sum(-1),
        lambda x: shifted_exp(x) / shifted_exp(x).sum(0, keepdims=True),
        lambda x: shifted_exp(x) / shifted_exp(x).sum(-1, keepdims=True).T,
        lambda x: shifted_exp(x).T / shifted_exp(x).sum(-1, keepdims=True),
        lambda x: jnp.exp(x - x.max(-1)) / jnp.exp(x - x.max(-1)).sum(-1, keepdims=True),
    ],
)
def test_what_only_looks_like_a_softmax_is_left(function):
    model = support.optimized(Model({DEFAULT_ENTRY: graph_of(function, floats(4, 4))}))
    assert "Softmax" not in {node.op for node in model.all_nodes()}


def test_an_index_that_is_always_in_range_is_not_guarded():
    assert arithmetic("looked_up") == {"Maximum": 1, "Minimum": 1, "GatherV2": 1}
    assert arithmetic("out_of_range")["SelectV2"] == 2


@pytest.mark.parametrize("name", ["weights_first", "weights_first_twice"])
def test_weights_on_the_left_make_a_dense_layer(name):
    (product,) = [node for node in running(name) if node.op == "MatMul"]
    assert constants.is_constant(product.inputs[1])
    assert "Transpose" not in {node.op for node in running(name)}
