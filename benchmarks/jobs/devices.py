"""Whole models in LiteRT's GPU delegate, and in TFLite Micro beside the official converter's."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench, Job, targets
from benchmarks.jobs.running import call_config
from benchmarks.measuring import ROOT, measure
from benchmarks.pretrained import inputs
from benchmarks.pretrained.catalog import CATALOG, MODELS
from benchmarks.report import Row
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.targets.registry import FORMATS
from coldchain.targets.tflite import wheels

TFLITE = FORMATS["tflite"]
VELA = wheels.Wheel("ethos-u-vela", "5.2.0", ("lxml",))
PRETRAINED = CATALOG | {
    "whisper_encoder": CATALOG["whisper"]._replace(function=f"{MODELS}:whisper_encoder", calls=inputs.sounds),
}
AS_ROUNDED = {"mixed_precision": False, "max_error": 10, "min_agreement": 0}  # no search: each layer has 8 bits


def keras_folder(bench: Bench, name: str) -> Path:
    folder = bench.folder / "workloads" / f"keras-{name}"
    if not (folder / "examples.npz").exists():
        measure([sys.executable, ROOT / "benchmarks" / "workloads" / "keras_models.py", name, folder], bench.serverless)
    return folder


def config_of(bench: Bench, name: str) -> dict[str, Any]:
    if name in PRETRAINED:
        return PRETRAINED[name]._replace(examples=2, longest=512 * (name == "minilm")).config(name, bench.scratch)
    if name in ("resnet18", "smollm2_flat_step"):
        return call_config(bench, bench.workload(name))
    folder = keras_folder(bench, name)
    return {"name": name, "source": {"keras": f"{folder}/model.keras"}, "examples": f"{folder}/examples.npz"}


def on_gpu(bench: Bench, name: str) -> Iterator[Row]:
    """The run fails unless every op is delegated. In float it also has the default budget."""
    config = config_of(bench, name)
    options = {"backends": ["cpu", "gpu"], "sizes": {"length": 32} if config.get("constraints") else {}}
    wanted = targets("tflite", ["none"], **options) | targets("tflite", ["dynamic"], **options, **AS_ROUNDED)
    bench.ours(bench.write_config(config, wanted), server=False)
    release = bench.released(name)
    for key, target in json.loads((release / "manifest.json").read_text())["targets"].items():
        cpu, gpu = (each["error"] for each in target["measurements"])
        row = {"table": "Wholly on the GPU delegate", "Model": name, "Mode": target["quantize"]}
        ops = sum(TFLITE.describe(release / key).ops.values())
        yield row | {"Ops": ops, "Error on the CPU": cpu, "Error on the GPU": gpu, "Met": gpu <= 1.25 * cpu + 1e-4}


def in_micro(folder: Path, unseen: Path, scratch: Path) -> Row:
    calls, (name,) = np.load(unseen), TFLITE.describe(folder).signatures[DEFAULT_ENTRY].inputs
    with closing(TFLITE.start("micro")) as runtime:
        runtime.load(folder)
        got = np.concatenate(
            [y for x in calls["x"] for y in runtime.call(DEFAULT_ENTRY, {name: x[None]}).outputs.values()]
        )
    file, environment = folder / "model.tflite", os.environ | {"PYTHONPATH": str(VELA.setup())}
    vela = [sys.executable, "-m", "ethosu.vela", file, "--output-dir", scratch, "--accelerator-config=ethos-u55-128"]
    (left,) = re.findall(r"CPU operators = (\d+)", measure(vela, environment).stdout)
    return {
        "Error": float(np.sqrt(np.square(got - calls["y"]).mean()) / calls["y"].std()),
        "KB": file.stat().st_size / 1e3,
        "Arena KB": (runtime.arena or 0) / 1e3,
        "Ops off the NPU": int(left),
    }


def on_microcontroller(bench: Bench, name: str) -> Iterator[Row]:
    folder, target = keras_folder(bench, name), {"format": "tflite", "backends": ["micro"], "max_error": 10}
    bench.ours(bench.write_config(config_of(bench, name), {"micro": target}), server=False)
    sides = bench.released(name) / "micro", folder / "official"
    ours, official = (in_micro(side, folder / "unseen.npz", bench.scratch) for side in sides)
    label = {"table": "In TFLite Micro", "Model": name}
    yield (
        label | {"By": "coldchain"} | ours | {"Met": ours["Error"] <= official["Error"] and not ours["Ops off the NPU"]}
    )
    yield label | {"By": "official"} | official


ON_GPU = ("resnet18", "mobilenet_v3", "convnext", "vit", "dinov2", "minilm", "whisper_encoder", "smollm2_flat_step")
JOBS: dict[str, Job] = {
    **{f"gpu/{name}": partial(on_gpu, name=name) for name in ON_GPU},
    **{
        f"micro/{name}": partial(on_microcontroller, name=name)
        for name in ("mlp", "cnn", "keyword_spotter", "mobilenet_v2")
    },
}
