"""The models that each side publishes, in stock runtimes, on inputs that neither converter saw."""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, Job, examples_for, targets
from benchmarks.jobs.marks import SEEDED_BUDGET
from benchmarks.measuring import MB, CommandError, measure
from benchmarks.report import Row
from benchmarks.stock.models import stacked
from benchmarks.workloads.catalog import PRETRAINED

MODES = {"tflite": ("none", "float16", "dynamic", "int8"), "tfjs": ("none", "float16", "uint16", "uint8")}
CALLS = {"litert": 4, "wasm": 4, "cpu": 1}  # a large model takes most of a minute on the cpu backend
GIVING_UP = ("timeout", "--verbose", "120")  # the official encoder_base takes over 20 minutes a call there


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def profile(runtime: str, folder: Path, unseen: Path) -> Row:
    row: Row = {"MB": size_of(folder) / MB}
    files = [folder, unseen / f"calls-{runtime}.npz", unseen / f"answers-{runtime}.npy"]
    command = [*GIVING_UP, sys.executable, "-m", "benchmarks.stock.profile", runtime, *files]
    try:
        found = json.loads(measure(command, os.environ).stdout)
    except CommandError as failure:
        return row | {"Fails with": str(failure).splitlines()[-1][:120]}
    return row | {
        "Error": found["error"],
        "Load ms": 1000 * found["load"],
        "Latency ms": 1000 * found["latency"],
        "Peak MB": found["memory"] / MB,
    }


def ratios(ours: Row, official: Row) -> Row:
    if "Fails with" in ours or "Fails with" in official:
        return {}
    return {"Times faster": official["Latency ms"] / ours["Latency ms"], "Share of size": ours["MB"] / official["MB"]}


def compare(bench: Bench, name: str, format: str, modes: tuple[str, ...]) -> Iterator[Row]:
    workload = bench.workload(name)
    wanted = targets(format, modes, **({} if name in PRETRAINED else {"max_error": SEEDED_BUDGET}))
    bench.ours(bench.write_config(workload.config(examples_for(modes)), wanted), server=False)
    calls, answers = workload.unseen(max(CALLS.values()))
    for runtime, count in CALLS.items():
        np.savez(bench.scratch / f"calls-{runtime}.npz", allow_pickle=False, **stacked(calls[:count]))
        np.save(bench.scratch / f"answers-{runtime}.npy", np.concatenate(answers[:count]))

    for mode in modes:
        for runtime in ["litert"] if format == "tflite" else ["wasm", "cpu"]:
            label = {"table": "Published models", "Model": name, "Runtime": runtime, "Mode": mode}
            ours = profile(runtime, bench.released(name) / f"{format}-{mode}", bench.scratch)
            if bench.ours_only:
                yield label | {"By": "coldchain"} | ours
                break
            official = profile(runtime, bench.official_output(workload, format, mode), bench.scratch)
            yield label | {"By": "coldchain"} | ours | ratios(ours, official)
            yield label | {"By": "official"} | official
            if "Fails with" not in official:
                break  # the cpu backend is only for models that wasm cannot run


def jobs(modes: list[str] | None) -> dict[str, Job]:
    chosen = {format: tuple(mode for mode in known if mode in (modes or known)) for format, known in MODES.items()}
    return {
        f"{name}/{format}": partial(compare, name=name, format=format, modes=chosen[format])
        for name in ("small_cnn", "resnet50", "encoder_base", "resnet18", "minilm")
        for format in MODES
        if chosen[format]
    }
