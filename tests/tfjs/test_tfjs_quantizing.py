import json

import numpy as np
import pytest
import support
import tensorflow as tf

from coldchain.core.differences import relative_error
from coldchain.graph.ir import DEFAULT_ENTRY

rng = np.random.default_rng(1)


def uneven(*shape, axis=-1):
    """Channels whose sizes differ a hundredfold, as folded batch norms leave them."""
    weights = np.moveaxis(rng.normal(size=shape), axis, -1) * np.geomspace(0.002, 0.2, shape[axis])
    return np.moveaxis(weights, -1, axis).astype(np.float32)


KERNEL, DEPTHWISE, DENSE = uneven(3, 3, 8, 32), uneven(5, 5, 8, 8), uneven(64, 48)
TABLE, POSITIONS, STACKED = uneven(400, 64, axis=0), uneven(40, 64), uneven(3, 64, 64)
KERNEL[..., 0] = 0  # a dead channel, which gives its bias
BIAS = np.linspace(0.01, 0.1, 64, dtype=np.float32)
IMAGE, ROWS = rng.normal(size=(2, 6, 6, 8)).astype(np.float32), rng.normal(size=(20, 64)).astype(np.float32)
HUGE = np.where(np.arange(64) % 16, 1, 50).astype(np.float32)
IDS = np.arange(0, 400, 20, dtype=np.int32)


def looped(x):
    step = lambda at, x, weights: (at + 1, x @ tf.gather(weights, at), weights)  # noqa: E731
    return tf.while_loop(lambda at, *_: at < 3, step, [0, x, tf.constant(STACKED)])[1]


# name: (function, input, the axis of the output along which the weights' channels lie)
USES = {
    "conv relu": (lambda x: tf.nn.relu(tf.nn.conv2d(x, KERNEL, 1, "SAME") + BIAS[:32]), IMAGE, -1),
    "conv relu6": (lambda x: tf.nn.relu6(tf.nn.conv2d(x * 9, KERNEL, 1, "SAME") + BIAS[:32]), IMAGE, -1),
    "depthwise": (lambda x: tf.nn.depthwise_conv2d(x, DEPTHWISE, [1] * 4, "SAME") + BIAS, IMAGE, -1),
    "dense": (lambda x: x @ DENSE, ROWS, -1),
    "dense with huge inputs": (lambda x: (x * HUGE) @ (DENSE / HUGE[:, None]) + BIAS[:48], ROWS, -1),
    "weights on the left": (lambda x: tf.matmul(TABLE, x, transpose_b=True), ROWS, 0),
    "embedding": (lambda ids: tf.gather(TABLE, ids), IDS, 0),
    "tied embedding": (lambda ids: tf.matmul(tf.gather(TABLE, ids), TABLE, transpose_b=True), IDS, -1),
    "positions": (lambda x: tf.slice(POSITIONS, [0, 0], [tf.shape(x)[0], 64]), ROWS, -1),
    "elementwise": (lambda x: tf.reduce_sum(x[:, None] * POSITIONS, 0), ROWS, -1),
    "stacked layers": (looped, ROWS, -1),
}


def written(folder):
    document = json.loads((folder / "model.json").read_text(), parse_constant=pytest.fail)
    return document, [weight for group in document["weightsManifest"] for weight in group["weights"]]


def stored_types(folder):
    large = (weight for weight in written(folder)[1] if np.prod(weight["shape"]) >= 1024)
    return sorted(weight.get("quantization", weight)["dtype"] for weight in large)


def answer(folder, inputs, backend="wasm"):
    runtime = support.started(backend)
    runtime.load(folder)
    return runtime.call(DEFAULT_ENTRY, inputs).outputs["y0"]


@pytest.mark.parametrize("name", USES)
def test_uint8_keeps_even_the_smallest_channel(name, traced, tmp_path):
    function, x, axis = USES[name]
    layers = support.write_model(traced(function, {"x": x}, dynamic=[0]), "wasm", tmp_path, "uint8")
    assert len(layers) == 1
    assert stored_types(tmp_path) == ["uint8"]
    want = np.moveaxis(function(x), axis, 0)
    for backend in ("wasm", "cpu"):
        got = np.moveaxis(answer(tmp_path, {"x": x}, backend), axis, 0)
        assert max(map(relative_error, got, want)) < 0.04  # one scale for the tensor gives over 0.5

    if name != "elementwise":  # nothing is done to the whole weight on each call
        document, (weight, *_) = written(tmp_path)
        graph = document["modelTopology"]
        nodes = [*graph["node"], *(node for function in graph["library"]["function"] for node in function["nodeDef"])]
        assert not {"Mul", "Reshape"} & {node["op"] for node in nodes if weight["name"] in node.get("input", ())}


@pytest.mark.parametrize(("mode", "kept"), [("float16", "float32"), ("uint16", "float32"), ("uint8", "uint16")])
def test_kept_layers_get_the_next_precision(mode, kept, traced, tmp_path):
    def function(x):
        return x @ STACKED[0] @ DENSE

    model, errors = traced(function, {"x": ROWS}), []
    first, second = support.write_model(model, "wasm", tmp_path, mode)
    for keep, types in {(): [mode, mode], (first.name,): [kept, mode], (first.name, second.name): [kept, kept]}.items():
        layers = support.write_model(model, "wasm", tmp_path, mode, bits=dict.fromkeys(keep, int(kept[-2:])))
        assert [layer.name for layer in layers] == [first.name, second.name]
        assert stored_types(tmp_path) == sorted(types)
        errors.append(relative_error(answer(tmp_path, {"x": ROWS}), function(ROWS)))
    assert errors[2] < errors[0] / 20
    assert errors[0] < (0.02 if mode == "uint8" else 1e-3)


@pytest.mark.parametrize("mode", ["float16", "uint16", "uint8"])
@pytest.mark.parametrize("sentinel", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_sentinels_and_integers_stay_exact(mode, sentinel, traced, tmp_path):
    mask = np.triu(np.full((32, 48), sentinel, np.float32), 1)
    order = rng.permutation(32 * 48).astype(np.int32)
    inputs = {"x": rng.normal(size=(32, 64)).astype(np.float32)}

    def function(x):
        return tf.gather(tf.reshape(x @ DENSE + mask, [-1]), order)

    support.write_model(traced(function, inputs), "wasm", tmp_path, mode)
    assert stored_types(tmp_path) == sorted(
        [mode, mode if (mode, sentinel) == ("float16", -np.inf) else "float32", "int32"]
    )
    np.testing.assert_allclose(answer(tmp_path, inputs), function(**inputs), rtol=1e-6, atol=0.1)
