"""A user's folder with a tiny model, released by the real command line."""

import json
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import support

from coldchain.config.loading import load
from coldchain.releases import operating

MODEL = """\
import jax.numpy as jnp

def apply(variables, x):
    return jnp.tanh(x @ variables["kernel"] + variables["bias"])
"""


class Project:
    def __init__(self, folder, name="tiny", **settings):
        self.folder, self.name, self.file = folder, name, folder / f"{name}.yaml"
        self.traps = folder / "traps"
        self.traps.mkdir(parents=True, exist_ok=True)
        self.x = np.random.default_rng(0).normal(size=(8, 16)).astype("float32")
        (folder / "model.py").write_text(MODEL)
        np.savez(folder / "examples.npz", x=self.x)
        self.train()
        self.settings = {
            "name": name,
            "source": {"checkpoint": f"{name}.npz", "model": "model.py:apply"},
            "inputs": {"x": {"shape": ["batch", 16]}},
            "examples": "examples.npz",
            "targets": {"phone": {"format": "tflite"}},
            "publish": {"to": "released"},
        }
        self.configure(**settings)

    def configure(self, **settings):
        self.settings |= settings
        self.file.with_suffix(".new").write_text(json.dumps(self.settings))
        self.file.with_suffix(".new").replace(self.file)

    def train(self):
        """New weights, which no cache has seen."""
        generator = np.random.default_rng(uuid.uuid4().int)
        kernel, bias = (generator.uniform(-0.3, 0.3, shape).astype("float32") for shape in ((16, 4), 4))
        np.savez(self.folder / "new.npz", kernel=kernel, bias=bias)
        (self.folder / "new.npz").replace(self.folder / f"{self.name}.npz")
        self.expected = np.tanh(self.x @ kernel + bias)

    def run(self, *arguments, status=0, **environment):
        [outcome] = support.run_json(self.file, *arguments, status=status, **self.trapped, **environment)
        return outcome

    @property
    def trapped(self):
        path = filter(None, [str(Path(__file__).with_name("traps")), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(path), "COLDCHAIN_TEST_TRAPS": self.traps}

    def trap(self, stage, action, step):
        (self.traps / f"{stage}.trap").write_text(f"{action} {step}")

    @property
    def unsprung(self):
        return [trap.stem for trap in self.traps.glob("*.trap")]

    def survivors(self):
        """Each worker leads a session, which whatever it starts is in too."""
        sessions, alive = {int(file.stem) for file in self.traps.glob("*.worker")}, []
        for pid in psutil.pids():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(pid) in sessions and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    alive.append(pid)
        return alive

    @property
    def config(self):
        return load(self.file)

    def whole_live_release(self):
        release, faults = operating.verify(self.config)
        assert not faults
        return release

    def assert_serves_its_weights(self, tolerance=1e-5):
        """As a reader would: follow latest.json, and run the file that it leads to."""
        from ai_edge_litert.interpreter import Interpreter

        from coldchain.store.filesystems import open_url

        filesystem, root = open_url(self.config.publish.to)
        content = filesystem.cat_file(f"{root}/{self.name}/{self.whole_live_release()}/phone/model.tflite")
        answer = Interpreter(model_content=content).get_signature_runner()(x=self.x)["output"]
        np.testing.assert_allclose(answer, self.expected, atol=tolerance)


def computed(outcome):
    """The stages that were not cached."""
    return {stage["stage"] for stage in outcome["stages"] if not stage["cached"]}


def attempts(outcome):
    return {stage["stage"]: stage["attempts"] for stage in outcome["stages"]}


def eventually(condition, seconds=400):
    """The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.5)
    return result
