"""One model as a TFLite target in LiteRT.js, and as a TF.js target, both on wasm in the same Chromium."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, Job, examples_for, targets
from benchmarks.jobs.published import size_of
from benchmarks.measuring import MB
from benchmarks.report import Row
from benchmarks.stock.models import Array, Arrays
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.targets.base import Runtime
from coldchain.targets.tfjs import runtime as tfjs
from coldchain.targets.tflite.browser import LiteRTJS

PAIRS = {"none": "none", "dynamic": "uint8"}  # a TFLite mode, and TF.js's of the same size
CALLS, ROUNDS = 4, 3


def profile(runtime: Runtime, folder: Path, calls: list[Arrays], answers: list[Array]) -> Row:
    with closing(runtime):
        started = time.perf_counter()
        runtime.load(folder)
        loaded = time.perf_counter() - started
        runtime.call(DEFAULT_ENTRY, calls[0])
        results = [runtime.call(DEFAULT_ENTRY, call) for call in calls * ROUNDS]
    got = [next(iter(result.outputs.values())) for result in results]
    return {
        "MB": size_of(folder) / MB,
        "Error": max(
            float(np.linalg.norm(y - want) / np.linalg.norm(want)) for y, want in zip(got, answers, strict=False)
        ),
        "Load ms": 1000 * loaded,
        "Latency ms": 1000 * statistics.median(result.seconds for result in results),
    }


def compare(bench: Bench, name: str) -> Iterator[Row]:
    workload, loose = bench.workload(name), {"max_error": 1}  # so that no search changes a mode
    wanted = targets("tflite", [*PAIRS], backends=["browser"], **loose) | targets("tfjs", [*PAIRS.values()], **loose)
    bench.ours(bench.write_config(workload.config(examples_for([*PAIRS])), wanted), server=False)
    unseen, release = workload.unseen(CALLS), bench.released(name)
    for lite_mode, tfjs_mode in PAIRS.items():
        lite = profile(LiteRTJS("browser"), release / f"tflite-{lite_mode}", *unseen)
        other = profile(tfjs.start("wasm", in_browser=True), release / f"tfjs-{tfjs_mode}", *unseen)
        label = {"table": "In Chromium, on wasm with one thread", "Model": name}
        faster = other["Latency ms"] / lite["Latency ms"]
        yield label | {"Runtime": "LiteRT.js", "Mode": lite_mode} | lite | {"Times faster": faster}
        yield label | {"Runtime": "TF.js", "Mode": tfjs_mode} | other


JOBS: dict[str, Job] = {name: partial(compare, name=name) for name in ("small_cnn", "resnet18", "minilm")}
