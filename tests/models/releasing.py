"""Release a model from the command line, then use the published files as their users would."""

import json
from contextlib import contextmanager
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import support

from benchmarks.stock.models import started
from benchmarks.workloads import seeded
from coldchain.core.differences import relative_error
from tests.models import architectures

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
RUNTIME_OF = {"tfjs": "wasm", "tflite": "litert", "saved_model": "tensorflow"}
EVERY_FORMAT = {format: {"format": format} for format in RUNTIME_OF}
BUDGETS = {"none": 1e-4, "float16": 1e-2, "uint16": 1e-2, "uint8": 5e-2, "dynamic": 5e-2, "int8": 5e-2}


def run(config, folder, *overrides, status=0):
    settings = [word for override in (f"publish.to={folder}", *overrides) for word in ("--set", override)]
    (outcome,) = support.run_json(config, *settings, status=status)
    return outcome


class Release:
    def __init__(self, config, folder, *overrides):
        self.outcome = run(config, folder, *overrides)
        model = folder / self.outcome["name"]
        self.folder = model / json.loads((model / "latest.json").read_text())["release"]
        self.targets = json.loads((self.folder / "manifest.json").read_text())["targets"]

    def size(self, target, pattern="*"):
        return sum(path.stat().st_size for path in (self.folder / target).rglob(pattern) if path.is_file())

    def budget(self, target):
        return BUDGETS[self.targets[target]["mode"]]

    @contextmanager
    def loaded(self, target, runtime=None):
        with started(runtime or RUNTIME_OF[self.targets[target]["format"]]) as model:
            model.load(self.folder / target)
            yield model

    def error(self, target, calls, answers, runtime=None):
        """The worst over the calls, for a model with one output."""
        with self.loaded(target, runtime) as model:
            errors = [relative_error(*model(**call).values(), want) for call, want in zip(calls, answers, strict=True)]
        print(f"{self.outcome['name']} {target}: {self.size(target):,} bytes, error {max(errors):.2e}")
        return max(errors)


def write_config(folder, **config):
    path = folder / "config.yaml"
    path.write_text(json.dumps(config))
    return path


class Seeded:
    """One of `architectures`, with a checkpoint and examples on disk."""

    def __init__(self, name, folder, examples):
        self.name, self.folder = name, folder
        self.module = getattr(architectures, name)()
        self.variables = seeded.variables(self.module, *examples.values())
        self.checkpoint = folder / "checkpoint.msgpack"
        self.checkpoint.write_bytes(flax.serialization.to_bytes(self.variables))
        np.savez(folder / "examples.npz", **examples)

    def config(self, **fields):
        source = {"checkpoint": self.checkpoint.name, "model": f"{architectures.__file__}:{self.name}"}
        return write_config(self.folder, name=self.name.lower(), source=source, examples="examples.npz", **fields)

    def answers(self, calls):
        apply = jax.jit(self.module.apply)
        return [np.asarray(apply(self.variables, **call)) for call in calls]
