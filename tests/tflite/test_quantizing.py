"""Smaller weights, calibrated activations, and the sentinels that must come through both."""

import numpy as np
import pydantic
import pytest
from ai_edge_litert.interpreter import Interpreter
from tflite.graphs import FORMAT, TARGET, error, floats, kernel, op_counts, size, tf, write

from coldchain.core.errors import UnsupportedError

BUDGETS = {"float16": 2e-3, "dynamic": 0.03, "int8": 0.05}
IMAGES = [(floats(2, 12, 12, 32, seed=seed),) for seed in range(5)]
ROWS = floats(16, 128)


def cnn(x):
    def conv(x, seed, window=3):
        return tf.nn.conv2d(x, kernel(window, window, x.shape[-1], 64, seed=seed), 1, "SAME") + floats(64) / 9

    x = tf.pad(conv(x, 1), [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=-np.inf)
    x = tf.nn.max_pool2d(x, 3, 2, "VALID")
    x = tf.nn.relu(x + conv(tf.nn.relu(conv(x, 2)), 3))
    x = tf.nn.depthwise_conv2d(x, kernel(5, 5, 64, 1) * 8, [1] * 4, "SAME")
    x = tf.concat([x * tf.sigmoid(conv(x, 4, 1)), tf.tanh(x)], 3)
    x = tf.nn.conv2d_transpose(x, kernel(2, 2, 32, 128), [2, 12, 12, 32], 2) + floats(32)
    return tf.reduce_mean(tf.nn.avg_pool2d(x, 2, 2, "VALID"), (1, 2)) @ kernel(32, 40)


def scales_verdict(folder):
    files, scales = FORMAT.examine(folder, TARGET)
    assert files.passed and scales.passed, (files, scales)
    return scales.detail


def stored_types(folder):
    return FORMAT.describe(folder).weight_bytes


@pytest.mark.parametrize("mode", BUDGETS)
def test_a_cnn_shrinks_and_stays_right_on_unseen_inputs(mode, tmp_path):
    layers = write(tmp_path, cnn, *IMAGES[0], mode=mode, examples=IMAGES[1:])
    assert len({layer.name for layer in layers}) == len(layers) == 7
    assert size(tmp_path) < sum(layer.size for layer in layers) * FORMAT.modes[mode] / 32 * 1.2
    assert 0 < error(tmp_path, cnn, *IMAGES[0]) < BUDGETS[mode]
    scales_verdict(tmp_path)


def test_int8_stays_in_integers_from_the_first_layer_to_the_last(tmp_path):
    write(tmp_path, cnn, *IMAGES[0], mode="int8")
    assert op_counts(tmp_path)["DEQUANTIZE"] == 1
    assert "Layers: 7 in int8 with calibrated ranges." in scales_verdict(tmp_path)


def test_integer_inputs_and_outputs(tmp_path):
    write(tmp_path, cnn, *IMAGES[0], mode="int8", examples=IMAGES[1:], integer_io=True)
    interpreter = Interpreter(str(tmp_path / "model.tflite"))
    for detail in (*interpreter.get_input_details(), *interpreter.get_output_details()):
        assert detail["dtype"] == np.int8 and detail["quantization"][0] > 0
    assert error(tmp_path, cnn, *IMAGES[0]) < 0.05


@pytest.mark.parametrize("last", [lambda x: x, tf.nn.softmax])
def test_integer_outputs_have_room_for_a_surer_answer(last, tmp_path):
    weights = kernel(128, 40)
    examples = [(floats(1, 128, seed=seed),) for seed in range(24)]
    top = max(float(np.max(x @ weights)) for (x,) in examples)
    sure = weights[None, :, 0] * (1.7 * top / np.sum(weights[:, 0] ** 2))
    write(tmp_path, lambda x: last(x @ weights), *examples[0], mode="int8", examples=examples, integer_io=True)
    assert error(tmp_path, lambda x: last(x @ weights), sure) < 0.05


def test_integer_edges_need_int8_and_a_range(tmp_path):
    with pytest.raises(pydantic.ValidationError, match="needs `quantize: int8`"):
        FORMAT.options(format="tflite", quantize="dynamic", integer_io=True)
    with pytest.raises(UnsupportedError, match="`y0` cannot be int8"):
        write(tmp_path, lambda x: tf.where(x > 0, x @ kernel(128, 128), -1e9), ROWS, mode="int8", integer_io=True)


def masked_by_select(fill):
    return lambda scores, keep: tf.where(keep > 0, scores, fill)


MASKS = {
    "minus infinity": masked_by_select(-np.inf),
    "minus 1e9": masked_by_select(-1e9),
    "lowest float": masked_by_select(np.finfo("f").min),
    "added": lambda scores, keep: scores + (1 - keep) * -1e9,
    "stored": lambda scores, keep: scores + np.triu(np.full((16, 128), -1e9, "f"), 9),
    "stored infinity": lambda scores, keep: scores + np.triu(np.full((16, 128), -np.inf, "f"), 9),
    "as a bias": lambda scores, keep: scores + np.where(np.arange(128) < 9, 0, -1e9).astype("f"),
}


@pytest.mark.parametrize("mode", BUDGETS)
@pytest.mark.parametrize("mask", MASKS)
def test_masks_survive_though_calibration_saw_no_padding(mask, mode, tmp_path):
    def attention(x, keep):
        scores = MASKS[mask](x @ kernel(128, 128), keep)
        return tf.nn.softmax(scores) @ kernel(128, 128, seed=2), tf.nn.log_softmax(scores)[:, :9], scores

    write(
        tmp_path,
        attention,
        ROWS,
        np.ones(128, "f"),
        mode=mode,
        examples=[(floats(16, 128, seed=n), np.ones(128, "f")) for n in range(4)],
    )
    assert error(tmp_path, attention, ROWS, np.float32(np.arange(128) < 20)) < BUDGETS[mode]
    assert stored_types(tmp_path)["float16" if mode == "float16" else "int8"] >= 2 * 128 * 128
    scales_verdict(tmp_path)


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_a_layer_that_reads_a_mask_does_not_round_its_input(mode, tmp_path):
    weights = kernel(128, 64) * np.float32(np.arange(128) < 100)[:, None]

    def function(x, keep):
        return tf.where(keep > 0, x, -1e9) @ weights

    write(tmp_path, function, ROWS, np.ones(128, "f"), mode=mode)
    assert error(tmp_path, function, ROWS, np.float32(np.arange(128) < 100)) < 0.01


def test_a_bias_far_above_its_weights_does_not_saturate(tmp_path):
    weights = kernel(128, 64) * np.float32(np.where(np.arange(64) % 2, 1, 1e-9))
    weights[:, 0] = 0

    def function(x):
        return x @ weights + 3

    write(tmp_path, function, ROWS, mode="int8")
    assert "1 in int8 with calibrated ranges" in scales_verdict(tmp_path)
    assert error(tmp_path, function, ROWS) < 0.01


def test_activations_with_outliers_get_dynamic_ranges(tmp_path):
    def function(x):
        return tf.nn.relu(x @ kernel(128, 128)) @ kernel(128, 64)

    loud = ROWS * np.float32(300)
    write(tmp_path, function, ROWS, mode="int8", examples=[(ROWS,), (loud,)])
    assert "2 in int8 with dynamic ranges" in scales_verdict(tmp_path)
    assert max(error(tmp_path, function, x) for x in (ROWS, loud)) < 0.03


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
@pytest.mark.parametrize("tied", [False, True])
def test_examples_reveal_outlier_channels_which_are_evened_out(mode, tied, tmp_path):
    loudness = np.where(np.isin(np.arange(256), [3, 77]), 200, 1).astype("f")
    weights = kernel(256, 256) / loudness[:, None]
    seen, unseen = (floats(2, 8, 256, seed=seed) * loudness for seed in (0, 1))

    def function(x):
        return tf.nn.relu(x @ weights + 1), (x / loudness if tied else x[..., :4]) @ (
            weights if tied else weights[:4, :4]
        )

    write(tmp_path, function, seen, mode="dynamic")
    without = error(tmp_path, function, unseen)
    write(tmp_path, function, seen, mode=mode, examples=[(seen,)])
    assert error(tmp_path, function, unseen) < 0.02 < 0.1 < without
    assert stored_types(tmp_path)["int8"] == weights.size


@pytest.mark.parametrize("seed", range(12))
def test_random_stacks_of_layers_stay_within_budget(seed, tmp_path):
    rng = np.random.default_rng(seed)
    between = [
        *(
            tf.nn.relu6,
            tf.nn.leaky_relu,
            tf.nn.gelu,
            lambda x: x * tf.nn.relu6(x + 3) / 6,
            lambda x: x - tf.tanh(x) / 2,
        ),
        lambda x: tf.image.resize(x, (9, 7), "bilinear"),
        lambda x: tf.image.resize(x, (7, 9), "nearest"),
        lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], "REFLECT"),
        lambda x: tf.transpose(x, [0, 2, 1, 3])[:, 1:, ::-1],
        lambda x: tf.concat([x, tf.nn.relu(x)], 3),
    ]
    steps = [(between[n], *map(int, rng.integers(1, 4, 2))) for n in rng.permutation(len(between))[:3]]

    def function(x):
        for step, window, dilation in steps:
            x = step(tf.nn.conv2d(x, kernel(window, window, x.shape[-1], 32), 1, "SAME", dilations=dilation))
        return x

    for mode in ("dynamic", "int8"):
        write(tmp_path, function, *IMAGES[0], mode=mode, examples=IMAGES[1:])
        assert error(tmp_path, function, *IMAGES[0]) < 0.06
        scales_verdict(tmp_path)


@pytest.mark.parametrize("mode", BUDGETS)
def test_small_compared_and_integer_tensors_stay_exact(mode, tmp_path):
    def function(x):
        ids = np.arange(16 * 128, dtype="i").reshape(16, 128) * 100003
        return x[:, :8] @ kernel(8, 8), x >= ROWS, tf.where(x > 0, ids, -ids)

    assert write(tmp_path, function, ROWS, mode=mode) == []
    assert error(tmp_path, function, ROWS) < 1e-6


@pytest.mark.parametrize("factor", [1e-7, 1e6])
def test_weights_beyond_float16_stay_float32(factor, tmp_path):
    def function(x):
        return x @ (kernel(128, 64) * np.float32(factor))

    write(tmp_path, function, ROWS, mode="float16")
    assert error(tmp_path, function, ROWS) < 1e-5


def test_each_row_of_an_embedding_has_its_own_scale(tmp_path):
    table = floats(500, 64) * np.geomspace(1e-3, 10, 500, dtype="f")[:, None]

    def function(ids):
        return tf.gather(table, ids)

    write(tmp_path, function, np.int32([[0, 1]]), mode="dynamic")
    assert size(tmp_path) < table.nbytes / 3.5
    assert max(error(tmp_path, function, np.int32([[row, row + 1]])) for row in (0, 498)) < 0.01


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_the_layer_at_fault_ranks_first_and_keeping_it_mends_the_model(mode, tmp_path):
    spiky = kernel(128, 128, seed=3)
    spiky[0] = 30  # meets an input that is always zero, and takes every channel's range

    def function(x):
        return tf.nn.relu(x @ kernel(128, 128) - np.float32(np.arange(128) == 0) * 99) @ spiky

    layers = write(tmp_path, function, ROWS, mode=mode)
    before = error(tmp_path, function, ROWS)
    worst = max(layers, key=lambda layer: layer.error)
    assert len(write(tmp_path, function, ROWS, mode=mode, bits={worst.name: 16})) == len(layers)
    assert error(tmp_path, function, ROWS) < 0.04 < 0.3 < before
    assert stored_types(tmp_path)["float16"] == spiky.nbytes / 2
