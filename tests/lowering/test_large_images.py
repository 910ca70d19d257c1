"""Rewrites for models whose activations dwarf their weights."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from ai_edge_litert.interpreter import Interpreter
from jax import lax
from lowering.comparing import RUNTIMES, Suite, floats, graph_of

from coldchain.graph.ir import DEFAULT_ENTRY, Model
from coldchain.targets.tflite import MAIN_FILE, TFLite
from coldchain.targets.tflite.rewrites import large_images

IMAGE = floats(1, 12, 24, 4)


def layer(module, *shape):
    variables = jax.eval_shape(module.init, jax.random.key(0), jax.ShapeDtypeStruct(shape, np.float32))
    variables = jax.tree.map(lambda leaf: floats(*leaf.shape) / 2, variables)
    return lambda x: module.apply(variables, x)


def resized(x, height, width, method="bilinear"):
    return jax.image.resize(x, (len(x), height, width, x.shape[-1]), method)


def gated(x):
    first, second = jnp.split(nn.gelu(layer(nn.Dense(8), 8)(layer(nn.LayerNorm(), 8)(x))), 2, -1)
    return first * second


MOVES = {
    "halved": (lambda x: resized(x, 6, 12), IMAGE),
    "shrunk_unevenly": (lambda x: resized(x, 4, 6), floats(2, 12, 24, 4)),
    "shrunk_one_way": (lambda x: resized(x, 12, 2), IMAGE),
    "nearest_smaller": (lambda x: resized(x, 6, 6, "nearest"), IMAGE),
    "nearest_larger": (lambda x: resized(x, 36, 48, "nearest"), IMAGE),
    "strided": (lambda x: x[:, 1::2, ::3, 1:], IMAGE),
    "repeated": (lambda x: jnp.repeat(x, 2, 1), IMAGE),
    "enlarged_then_mixed": (lambda x: layer(nn.Conv(2, (1, 1)), 1, 1, 4)(resized(x, 30, 48)), IMAGE),
    "transposed": (lambda x: nn.relu(layer(nn.ConvTranspose(3, (2, 2), (2, 2)), 1, 1, 4)(x)), IMAGE),
    "enlarged_a_lot": (lambda x: resized(x, 330, 350), IMAGE),
    "group_norm": (layer(nn.GroupNorm(2), 1, 1, 4), floats(2, 12, 24, 4)),
    "fused_heads": (lambda x: math.prod(x.reshape(2, 6, 3, 2, 4).transpose(2, 0, 3, 1, 4)), floats(2, 6, 24)),
    "gated": (gated, floats(1, 64, 64, 8)),
}
SUITE = Suite(MOVES | {"shrunk_by_a_fraction": (lambda x: resized(x, 5, 9), IMAGE)})


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_moved_work_gives_jax_answers(runtime):
    for name in SUITE.cases:
        SUITE.check(name, runtime)


def written(folder, function, x):
    support.write_model(Model({DEFAULT_ENTRY: graph_of(function, x)}), "litert", folder)
    return TFLite().describe(folder).ops


@pytest.mark.parametrize("name", MOVES)
def test_xnnpack_takes_it_whole(name, tmp_path):
    counts = written(tmp_path, *MOVES[name])
    assert not counts.keys() & {"BATCH_MATMUL", "TRANSPOSE_CONV"}
    interpreter = Interpreter(str(tmp_path / MAIN_FILE))
    interpreter.allocate_tensors()
    (partition,) = [op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE"]
    assert interpreter.get_input_details()[0]["index"] in partition["inputs"]
    assert list(partition["outputs"]) == [interpreter.get_output_details()[0]["index"]]


def test_a_norms_gain_and_the_split_go_into_the_weights(tmp_path):
    counts = written(tmp_path, *MOVES["gated"])
    assert (counts["FULLY_CONNECTED"], counts["MUL"], counts["ADD"], counts.get("SLICE")) == (2, 2, 1, None)


@pytest.mark.parametrize("seed", range(10))
def test_strips_give_the_whole_images_answer(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(large_images, "LARGEST_TABLE", 0)
    monkeypatch.setattr(large_images, "STRIP_COUNTS", [4])
    rng = np.random.default_rng(seed)
    groups, stride = rng.choice([1, 4]), [int(rng.integers(1, 3))] * 2
    kernel = floats(rng.integers(2, 6), rng.integers(1, 6), 4 // groups, 4)
    options = {
        "rhs_dilation": rng.integers(1, 3, 2).tolist() if stride == [1, 1] else None,
        "feature_group_count": int(groups),
    }

    def convolve(x):
        return lax.conv_general_dilated(
            x, kernel, stride, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
        )

    x = floats(1, 128, 11, 4)
    assert written(tmp_path, convolve, x)["RESHAPE"] == 2
    (runtime := support.started("litert")).load(tmp_path)
    np.testing.assert_allclose(runtime.call(DEFAULT_ENTRY, {"x0": x}).outputs["y0"], convolve(x), atol=1e-4)
