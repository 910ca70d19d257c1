"""How fast and how lean each side's TFLite file runs: a language model, large images, and five kinds of network."""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import PEERS, Bench, Job, targets
from benchmarks.measuring import MB, CommandError, measure
from benchmarks.report import Row
from benchmarks.workloads.catalog import Workload
from coldchain.core.differences import relative_error

NOISE = 0.03  # between two runs of one file


def call_of(workload: Workload, seed: int) -> Path:
    path = workload.folder / f"call-{seed}.npz"
    if not path.exists():
        np.savez(path, allow_pickle=False, **workload.inputs(1, seed))
    return path


def call_config(bench: Bench, workload: Workload) -> dict[str, Any]:
    """All but `targets` and `publish`, with one whole call as the example."""
    example = dict(np.load(call_of(workload, 1)))
    np.savez(bench.scratch / "examples.npz", allow_pickle=False, **{name: x[None] for name, x in example.items()})
    return {
        "name": workload.name,
        "source": {"checkpoint": str(workload.checkpoint), "model": workload.reference},
        "inputs": {name: {"shape": list(x.shape), "dtype": x.dtype.name} for name, x in example.items()},
        "examples": str(bench.scratch / "examples.npz"),
    }


def released(bench: Bench, workload: Workload, mode: str) -> Path:
    """With every weight in the mode's type, as on the official route. So there is no search, and a wide budget."""
    config = call_config(bench, workload)
    lenient = {} if mode == "none" else {"mixed_precision": False, "max_error": 1, "min_agreement": 0}
    bench.ours(bench.write_config(config, targets("tflite", [mode], **lenient)), server=False)
    return bench.released(workload.name) / f"tflite-{mode}"


def official(bench: Bench, workload: Workload, mode: str) -> Path:
    folder = bench.official_folder(workload, "tflite") / mode
    if not (folder / "model.tflite").exists():
        files = [workload.checkpoint, call_of(workload, 1), folder.parent]
        measure([sys.executable, PEERS / "to_tflite.py", workload.reference, *files, mode], bench.serverless)
    return folder


def run(folder: Path, call: Path) -> tuple[float, float, Any]:
    """Milliseconds, peak megabytes, and the logits or the only output."""
    found = json.loads(measure([sys.executable, "-m", "benchmarks.stock.one_call", folder, call], os.environ).stdout)
    outputs = dict(np.load(folder / "answer.npz"))
    return 1000 * found["latency"], found["memory"] / MB, outputs.get("logits", next(iter(outputs.values())))


def compare(bench: Bench, name: str, mode: str = "none", faster: float = 1, memory: float | None = 1) -> Iterator[Row]:
    if name.startswith("maxim") and "BENCH_MAXIM" not in os.environ:
        raise CommandError("Set BENCH_MAXIM to a checkout of google-research/maxim, and install einops.")
    workload = bench.workload(name)
    latency, peak, answer = run(released(bench, workload, mode), call_of(workload, 2))
    row: Row = {"table": "Running in LiteRT", "Model": name, "Mode": mode, "ms": latency, "Peak MB": peak}
    if not bench.ours_only:
        their_latency, their_peak, their_answer = run(official(bench, workload, mode), call_of(workload, 2))
        gain, share, slack = their_latency / latency, peak / their_peak, NOISE * (faster == 1)
        row |= {
            "Official ms": their_latency,
            "Official peak MB": their_peak,
            "Answers differ by": relative_error(answer, their_answer),
            "Times faster": gain,
            "Mark": faster,
            "Share of memory": share,
            "At most": memory,
            "Met": gain >= faster - slack and (memory is None or share <= memory + slack),
        }
    yield row


JOBS: dict[str, Job] = {
    "smollm2/step": partial(compare, name="smollm2_step", mode="dynamic", faster=3, memory=None),
    "smollm2/prompt": partial(compare, name="smollm2_prompt", mode="dynamic", memory=None),
    "dinov2": partial(compare, name="dinov2", faster=1.3, memory=None),
    **{f"five/{name}": partial(compare, name=name) for name in ("convnext", "swin", "mixer", "conformer", "denoiser")},
    "maxim/small": partial(compare, name="maxim_small", mode="dynamic"),
    "maxim/full": partial(compare, name="maxim", mode="dynamic", faster=1.25, memory=0.5),
}
