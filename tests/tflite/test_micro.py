"""Integer-only models, in the real TFLite Micro."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from lowering.comparing import floats, graph_of

from coldchain.core.differences import relative_error
from coldchain.core.records import Example
from coldchain.graph.ir import DEFAULT_ENTRY, Model
from coldchain.store.arrays import put_arrays
from coldchain.targets.tflite import MAIN_FILE, TFLite, reading, wheels
from coldchain.targets.tflite.calibrating import Range
from coldchain.targets.tflite.tensors import to_integers

FORMAT = TFLite()
TARGET = FORMAT.options(format="tflite", backends=["micro"])
FIRST, LAST, KERNEL = floats(32, 40) / 6, floats(40, 4) / 6, floats(3, 3, 1, 10) / 3


def hidden(x):
    return x.reshape(1, 32) @ FIRST


def convolved(x):
    return jax.lax.conv_general_dilated(x, KERNEL, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


MODELS = {
    "dense with softmax": lambda x: jax.nn.softmax(jax.nn.relu(hidden(x)) @ LAST),
    "convolution": lambda x: jnp.concatenate([jax.nn.relu6(y := convolved(x)), jnp.tanh(y)], -1).mean((1, 2)),
    "layer norm and gelu": lambda x: jax.nn.gelu(jax.nn.standardize(hidden(x))) @ LAST,
    "unit length": lambda x: (y := jax.nn.silu(hidden(x))) / jnp.linalg.norm(y, axis=-1, keepdims=True),
    "elu and log softmax": lambda x: jax.nn.log_softmax(jax.nn.elu(hidden(x)) @ LAST),
}


def write(folder, function, draw=lambda seed: floats(1, 8, 4, 1, seed=seed)):
    examples = tuple(Example(entry=DEFAULT_ENTRY, inputs=put_arrays({"x0": draw(seed)})) for seed in range(64))
    model = Model({DEFAULT_ENTRY: graph_of(function, draw(0))})
    support.write_model(model, "litert", folder, "int8", examples, backends=["micro"])


@pytest.mark.parametrize("name", MODELS)
def test_it_has_no_float_and_is_right_on_unseen_inputs(name, tmp_path):
    write(tmp_path, MODELS[name])
    assert {reading.dtype(x) for x in reading.read(tmp_path / MAIN_FILE).tensors()} <= {"int8", "int16", "int32"}
    unseen = [floats(1, 8, 4, 1, seed=seed) for seed in range(100, 110)]
    for runtime in map(support.started, ("litert", "micro")):
        runtime.load(tmp_path)
        got = np.stack([runtime.call(DEFAULT_ENTRY, {"x0": x}).outputs["y0"] for x in unseen])
        assert relative_error(got, np.asarray(jax.vmap(MODELS[name])(np.stack(unseen)))) < 0.05
    assert 500 < runtime.arena < 10_000


def test_pixels_in_and_a_class_out(tmp_path):
    def classify(pixels):
        return hidden(pixels / 127.5 - 1).argmax(-1)

    def draw(seed):
        return np.random.default_rng(seed).integers(0, 256, (1, 32), np.uint8)

    write(tmp_path, classify, draw)
    runtime = support.started("micro")
    runtime.load(tmp_path)
    right = [runtime.call(DEFAULT_ENTRY, {"x0": draw(n)}).outputs["y0"] == classify(draw(n)) for n in range(100, 120)]
    assert np.mean(right) >= 0.9


def test_what_stays_float_is_named(tmp_path):
    write(tmp_path, lambda x: jnp.sin(hidden(x)) @ LAST)
    (failed,) = (verdict for verdict in FORMAT.examine(tmp_path, TARGET) if not verdict.passed)
    assert (failed.gate, failed.steps) == ("integers", ["sin"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense with softmax", "convolution", "layer norm and gelu", "unit length"])
def test_vela_places_every_op_on_the_npu(name, tmp_path):
    write(tmp_path, MODELS[name])
    vela = wheels.Wheel("ethos-u-vela", "5.2.0", ("lxml",)).setup()
    command = [sys.executable, "-m", "ethosu.vela", tmp_path / MAIN_FILE, "--output-dir", tmp_path]
    said = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(vela)}, capture_output=True, text=True)
    assert re.findall(r"CPU operators = (\d+)", said.stdout) == ["0"], said.stdout + said.stderr


def test_padding_that_a_convolution_can_do_takes_no_arena(tmp_path):
    def padded(x):
        x, layout = jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0))), ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, KERNEL, (2, 2), "VALID", dimension_numbers=layout)

    write(tmp_path, padded)
    assert FORMAT.describe(tmp_path).ops == {"CONV_2D": 1}
    runtime, x = support.started("micro"), floats(1, 8, 4, 1, seed=3)
    runtime.load(tmp_path)
    assert relative_error(runtime.call(DEFAULT_ENTRY, {"x0": x}).outputs["y0"], np.asarray(padded(x))) < 0.03


def test_a_pool_over_the_whole_image_gets_steps_of_its_own(tmp_path):
    def pooled(x):
        return (
            jax.lax.reduce_window(jax.nn.relu(convolved(x)), 0.0, jax.lax.add, (1, 16, 16, 1), (1,) * 4, "VALID") / 256
        )

    write(tmp_path, pooled, draw := lambda seed: floats(1, 32, 32, 1, seed=seed))
    runtime = support.started("micro")
    runtime.load(tmp_path)
    got = runtime.call(DEFAULT_ENTRY, {"x0": draw(100)}).outputs["y0"]
    assert relative_error(got, np.asarray(pooled(draw(100)))) < 0.004


def test_pixels_from_minus_one_to_one_do_not_round_at_random():
    grid, pixels = Range(-1, 1, 0.5).grid, np.arange(256, dtype=np.float32) / 127.5 - 1
    codes = to_integers(pixels, float(grid.scales[0]), grid.zero_point, "int8")
    assert np.count_nonzero(np.diff(codes.astype(int)) != 1) == 1
