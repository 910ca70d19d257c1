"""The shape of lowered graphs, their precision and their fingerprints."""

import os
import subprocess
import sys
from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unoptimized
from jax import lax
from lowering.comparing import floats, graph_of, ints

from coldchain.core.differences import relative_error
from coldchain.graph import constants, ops
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model
from coldchain.graph.table import LEAVES
from coldchain.sources.jax import lowering

IMAGE = floats(1, 8, 8, 4)
PLUMBING = {"Placeholder", "Const", "Reshape"}


def op_counts(graph):
    return Counter(node.op for node in graph.all_nodes())


def layer(module, x):
    variables = jax.eval_shape(module.init, jax.random.key(0), x)
    return graph_of(module.apply, variables, x)


def run(graph, *inputs):
    return list(unoptimized.run(Model({DEFAULT_ENTRY: graph}), dict(zip(graph.inputs, inputs, strict=True))).values())


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (nn.Conv(6, (3, 3), 2, use_bias=False), {"Conv2D"}),
        (nn.Conv(6, (3, 3), padding=1, use_bias=False), {"Conv2D"}),
        (nn.Conv(4, (3, 3), feature_group_count=4, use_bias=False), {"DepthwiseConv2dNative"}),
        (nn.ConvTranspose(2, (4, 4), (2, 2), use_bias=False), {"Conv2DBackpropInput", "ReverseV2", "Transpose"}),
        (nn.DenseGeneral((2, 3), axis=(-2, -1), use_bias=False), {"MatMul"}),
        (nn.Sequential([lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME")]), {"MaxPool"}),
        (nn.Sequential([lambda x: jax.image.resize(x, (1, 16, 16, 4), "bilinear")]), {"ResizeBilinear"}),
    ],
)
def test_a_common_layer_is_its_natural_op(module, expected):
    assert set(op_counts(layer(module, IMAGE))) - PLUMBING == expected


@pytest.mark.parametrize(("shape", "method"), [((1, 16, 16, 4), "cubic"), ((1, 4, 16, 4), "bilinear")])
def test_other_resizes_are_not_taken_for_tensorflows(shape, method):
    assert "ResizeBilinear" not in op_counts(graph_of(lambda x: jax.image.resize(x, shape, method), IMAGE))


def test_an_embedding_gathers_straight_from_its_table():
    (gather,) = (node for node in layer(nn.Embed(50, 8), ints(1, 2)[None]).nodes() if node.op == "GatherV2")
    assert gather.inputs[0].op == "Placeholder"


def test_nodes_are_named_after_their_layers():
    assert [node.name for node in layer(nn.Dense(3), IMAGE).nodes() if node.op == "MatMul"] == ["Dense/dot_general"]


def test_a_broadcast_is_never_expanded():
    def model(x):
        noise = jax.random.normal(jax.random.key(0), (2000,))
        return jnp.where(jnp.tri(2000, dtype=bool), x, jnp.broadcast_to(noise, (2000, 2000))) + jnp.ones((2000, 2000))

    graph = graph_of(model, floats(1))
    assert max(node.output.size for node in graph.nodes() if node.op in LEAVES) == 2000
    assert "BitwiseAnd" not in op_counts(graph)


def test_a_long_scan_is_a_loop_whose_inner_buffers_stay_small():
    graph = graph_of(lambda xs: lax.scan(lambda c, x: (jnp.tanh(c + x),) * 2, 0.0, xs), floats(20_000))
    innermost = next(body for body in graph.graphs() if any(node.op == "Tanh" for node in body.nodes()))
    assert op_counts(graph)["Tanh"] == 1
    assert max(node.output.size for node in innermost.nodes() if node.op != "Placeholder") <= 32


def test_a_scan_over_stacked_weights_unrolls():
    weights, x = floats(12, 4, 4), ops.placeholder("float32", (1, 4))
    jaxpr = jax.make_jaxpr(lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w)[0])(weights, floats(1, 4))
    (y,) = lowering.lower(jaxpr, [ops.variable(weights, "w"), x])
    assert op_counts(Graph({"x": x}, {"y": y}))["MatMul"] == 12


def test_types_are_declared_at_the_edges_and_narrow_inside():
    graph = graph_of(lambda x: (x + 200, (x / 2).astype(jnp.bfloat16)), ints(100, dtype=np.uint8))
    assert [y.dtype for y in graph.outputs.values()] == ["uint8", "float32"]
    assert run(graph, ints(100, dtype=np.uint8)) == [44, 50]


def test_64_bit_programs_are_narrowed():
    with jax.enable_x64():
        function = lambda x: (x[x.argmax() - 1] * 2, jnp.sort(x).cumsum(), jnp.arange(3) // 2)  # noqa: E731
        x = np.array([1.5, 4, -2])
        for got, want in zip(run(graph_of(function, x), x), function(x), strict=True):
            assert got.dtype == want.dtype
            np.testing.assert_array_equal(got, want)


def test_16_bit_arithmetic_runs_as_its_float32_evaluation():
    def model(x, w):
        step = lambda h, row: (jnp.tanh(h @ w.astype(h.dtype) + row), None)  # noqa: E731
        h = lax.scan(step, jnp.zeros(4, jnp.bfloat16), x.astype(jnp.bfloat16))[0]
        return lax.cond(h[0] > 0, jax.nn.gelu, jnp.exp, h).at[1].add(1)

    x, w = floats(20, 4), floats(4, 4) / 2
    (wide,) = lowering.in_float32(jax.make_jaxpr(model)(x, w))(x, w)
    assert relative_error(run(graph_of(model, x, w), x, w)[0], np.asarray(wide)) < 1e-6
    assert 1e-4 < relative_error(np.asarray(wide), np.asarray(model(x, w), np.float32)) < 5e-2


def test_a_cast_there_and_back_is_not_16_bit_arithmetic():
    assert lowering.in_float32(jax.make_jaxpr(lambda x: x.astype(jnp.float16).T.astype(x.dtype) * 2)(IMAGE)) is None


def test_a_weight_is_rounded_when_it_is_written():
    weights = floats(200, 200)
    jaxpr = jax.make_jaxpr(lambda w: w.astype(jnp.bfloat16).astype(jnp.float32))(weights)
    (y,) = lowering.lower(jaxpr, [ops.const(weights)])
    np.testing.assert_array_equal(constants.evaluate(y), weights.astype(jnp.bfloat16).astype(np.float32))


def test_a_fingerprint_follows_all_that_decides_the_answers():
    def variant(scale=2.0, table=(1, 2, 3), axis=0, body=jnp.sin, seed=0, swap=False):
        def model(x, y):
            x, y = (y, x) if swap else (x, y)
            looped = lax.fori_loop(0, 9, lambda i, x: body(x), x * scale - y + np.float32(table))
            return looped.sum(axis) + jax.random.normal(jax.random.key(seed))

        return lowering.fingerprint(jax.make_jaxpr(model)(floats(3, 3), floats(3, 3)))

    changes = {"scale": 2.0000002, "table": (1, 2, 4), "axis": 1, "body": jnp.cos, "seed": 1, "swap": True}
    digests = [variant(), *(variant(**{name: value}) for name, value in changes.items())]
    with jax.threefry_partitionable(False):
        digests.append(variant())
    assert len(set(digests)) == len(digests)
    assert variant() == digests[0]


def test_a_fingerprint_is_the_same_in_another_process_and_on_other_lines():
    program = """
import jax, jax.numpy as jnp
from coldchain.sources.jax import lowering
def model(x):
    y = jax.checkpoint(jax.nn.relu)(x).at[0].add(jax.random.normal(jax.random.key(0)))
    return jax.lax.scan(lambda c, r: (c + r, c), 0.0, jnp.linalg.solve(jnp.outer(y, y), y))
digest = lowering.fingerprint(jax.make_jaxpr(model)(jnp.ones(3)))
"""
    exec(program, here := {})
    command = [sys.executable, "-c", f"\n\n{program}print(digest)"]
    there = subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert there.stdout.strip() == here["digest"]
