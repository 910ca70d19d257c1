import flax.serialization
import numpy as np
import pytest

from coldchain.flows.release import release_file
from coldchain.pipeline.run import SharedWorkers, shared_workers
from coldchain.workers.pool import WorkerPool

MODEL = """
import jax.numpy as jnp
from helper import activation

def classify(weights, x):
    for layer in weights["layers"].values():
        x = activation(x @ layer["kernel"] + layer["bias"])
    return x @ weights["head"]
"""
CONFIG = """
name: tiny
source: {checkpoint: weights.msgpack, model: "model.py:classify"}
inputs:
  x: {shape: [batch, 160]}
examples: examples.npz
labels: y
targets:
  web: {format: tfjs}
  phone: {format: tflite}
publish: {to: releases}
"""


class Project:
    """A folder with a small model, as a user has it."""

    def __init__(self, folder):
        self.folder, self.config, self.releases = folder, folder / "tiny.yaml", folder / "releases/tiny"
        rng = np.random.default_rng(0)

        def normal(*shape):
            return (rng.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)

        layers = {str(at): {"kernel": normal(160, 160), "bias": normal(160)} for at in range(4)}
        self.weights = {"layers": layers, "head": normal(160, 10)}
        self.save_weights()
        x = rng.standard_normal((32, 160)).astype(np.float32)
        np.savez(folder / "examples.npz", x=x, y=self.answer(x).argmax(-1))
        (folder / "model.py").write_text(MODEL)
        (folder / "helper.py").write_text("from jax.numpy import tanh as activation\n")
        self.config.write_text(CONFIG)

    def save_weights(self):
        (self.folder / "weights.msgpack").write_bytes(flax.serialization.msgpack_serialize(self.weights))

    def answer(self, x, activation=np.tanh):
        for layer in self.weights["layers"].values():
            x = activation(x @ layer["kernel"] + layer["bias"])
        return x @ self.weights["head"]

    def run(self, *overrides, rerun_from="nothing", publish=True):
        return release_file(str(self.config), overrides, (), rerun_from, publish)


@pytest.fixture(scope="module")
def warm_workers():
    """Workers that serve test after test, as they serve model after model in a batch."""
    with WorkerPool() as pool:
        pool.keep_warm = True
        previous = shared_workers.set(SharedWorkers(pool))
        yield
        shared_workers.reset(previous)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
