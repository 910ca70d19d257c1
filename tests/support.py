"""What tests in several areas need."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from coldchain.core.records import Optimized
from coldchain.graph import storage
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.pipeline import stages
from coldchain.pipeline.precision import measuring
from coldchain.targets.base import Plan
from coldchain.tensorflow.startup import import_tensorflow

RUNTIMES = {"wasm": "tfjs", "cpu": "tfjs", "litert": "tflite", "tensorflow": "saved_model"}
TFLITE_BACKENDS = ("browser", "gpu", "micro", "tflite")


def format_of(runtime):
    from coldchain.targets.registry import FORMATS

    return FORMATS["tflite" if runtime.split()[0] in TFLITE_BACKENDS else RUNTIMES.get(runtime, "tfjs")]


@cache
def started(runtime):
    running = format_of(runtime).start(runtime)
    atexit.register(running.close)
    return running


def optimized(model):
    """A frozen and optimized copy of a model."""
    import_tensorflow()
    return storage.load(stages.optimized(storage.save(model)))


def softmax(x):
    """TensorFlow's op in a graph. Run eagerly it is the definition, since oneDNN's kernel drops NaNs and high ranks."""
    import tensorflow as tf

    if not tf.executing_eagerly():
        return tf.nn.softmax(x)
    exponential = tf.exp(x - tf.reduce_max(x, -1, keepdims=True))
    return exponential / tf.reduce_sum(exponential, -1, keepdims=True)


def calibrate(stored, target, runtime, examples, plan):
    model = Optimized(model=stored, nodes_before=0, nodes_after=0)
    measuring.calibrate(model, target, runtime, examples, plan.workspace, plan.effort)


def write_model(model, runtime, folder, mode="none", calibration=(), effort=None, bits=(), **options):
    """Take a model through every stage up to the files of a target."""
    format = format_of(runtime)
    model = optimized(model)
    target = format.options(format=format.name, quantize=mode, **options)
    format.legalize(model, target)
    stored = storage.save(model)
    with tempfile.TemporaryDirectory() as workspace:
        effort = bool(calibration) if effort is None else effort
        plan = Plan(mode=mode, bits=dict(bits), workspace=workspace, effort=effort)
        if effort:
            calibrate(stored, target, runtime, calibration, plan)
        return format.write(storage.load(stored), target, plan, Path(folder))


def run_model(model, inputs, runtime, mode="none", entry=DEFAULT_ENTRY, **options):
    """The outputs by name for a dict of inputs, or a list of them for a list."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(model, runtime, folder, mode, **options)
        running = started(runtime)
        running.load(Path(folder))
        if isinstance(inputs, dict):
            return running.call(entry, inputs).outputs
        return [running.call(entry, each).outputs for each in inputs]


def cli(*arguments, cwd=None, timeout=900, **environment):
    command = [sys.executable, "-m", "coldchain", *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=timeout)


def run_json(*arguments, status=0, **options):
    """The models in the output of `coldchain run --json`, which must exit with `status`."""
    result = cli("run", *arguments, "--json", **options)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)["models"]
