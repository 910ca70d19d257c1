"""Time coldchain beside the official converters, and print the results as Markdown.

A JOB is a name from --list, or its first parts: `marks` (the default), `published/resnet50`, `3gb/tfjs-uint8`.
The official TF.js route gets its own environment in .tools/, unless BENCH_LEGACY_ENV names one that exists.
So do the quantizers that `quantized` compares with, unless BENCH_QUANTIZER_ENV does.
The exit status is 1 if a job failed or a mark was missed.
"""

import argparse
import compileall
import json
import os
import platform
import shutil
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.bench import Bench, Job, targets
from benchmarks.jobs import browser, devices, interfaces, marks, published, quantized, running, scale
from benchmarks.measuring import ROOT, SAMPLE_SECONDS
from benchmarks.report import Row, markdown

METHOD = f"""\
Each figure is one run of a whole command. coldchain validates and publishes, with default settings and a running
Prefect server unless the row says otherwise. Its COLDCHAIN_HOME starts with only the TF.js npm packages in it.
The official route only converts. Memory is the peak of the summed resident sizes of the command's processes,
sampled every {SAMPLE_SECONDS} s; the server is not among them.
"""


def all_jobs(modes: list[str] | None) -> dict[str, Job]:
    groups: dict[str, Mapping[str, Job]] = {
        "marks": marks.JOBS,
        "published": published.jobs(modes),
        "running": running.JOBS,
        "quantized": quantized.JOBS,
        "browser": browser.JOBS,
        "devices": devices.JOBS,
        "3gb": scale.OVER_2GB,
        "growth": scale.GROWTH,
        "interfaces": interfaces.JOBS,
    }
    return {f"{group}/{name}": job for group, jobs in groups.items() for name, job in jobs.items()}


def machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "tensorflow", "ai-edge-litert", "prefect"))
    hardware = (
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB"
    )
    return f"{hardware}; Python {platform.python_version()}, {libraries}."


def warm_up(bench: Bench) -> None:
    """An untimed release, so that no job pays for compiling bytecode or for the server's first requests."""
    for folder in ("coldchain", "flows", "tasks"):  # as an install has them, whatever PYTHONDONTWRITEBYTECODE says
        compileall.compile_dir(ROOT / folder, quiet=1)
    bench.go_cold()
    both = targets("tfjs", ["none"]) | targets("tflite", ["none"])
    bench.ours(bench.write_config(bench.workload("small_cnn").config(), both))


def run(bench: Bench, name: str, job: Job) -> Iterator[Row]:
    print(f"{time.strftime('%X')} {name}", file=sys.stderr)
    bench.go_cold()
    try:
        yield from job(bench)
    except Exception as failure:  # such as a missing program, which must not cost the later jobs their turn
        traceback.print_exception(failure)
        yield {"table": "Failures", "Job": name, "Met": False, "Last words": str(failure)[-300:]}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("jobs", metavar="JOB", nargs="*", default=["marks"])
    parser.add_argument("--list", action="store_true", help="list the jobs")
    parser.add_argument("--ours-only", action="store_true", help="skip the official route")
    parser.add_argument("--mode", action="append", help="limit the `published` jobs to this `quantize` mode")
    parser.add_argument("--folder", type=Path, default=ROOT / "out" / "bench", help="for checkpoints and results")
    options = parser.parse_args()

    known = all_jobs(options.mode)
    if options.list:
        print(*known, sep="\n")
        return 0
    chosen: dict[str, Job] = {}
    for prefix in options.jobs:
        matches = {name: job for name, job in known.items() if f"{name}/".startswith(f"{prefix.rstrip('/')}/")}
        chosen |= matches or parser.error(f"There is no job {prefix!r}. See --list.")

    results = options.folder / "results" / time.strftime("%Y%m%d-%H%M%S")
    results.parent.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with ExitStack() as resources:
        bench = Bench(options.folder.resolve(), options.ours_only, resources)
        resources.callback(shutil.rmtree, bench.scratch, ignore_errors=True)
        warm_up(bench)
        for name, job in chosen.items():
            rows += run(bench, name, job)
            # After every job, so that an interrupted run keeps what it measured.
            results.with_suffix(".json").write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1))
            results.with_suffix(".md").write_text(f"{machine()}\n\n{METHOD}\n{markdown(rows)}")

    print(results.with_suffix(".md").read_text())
    print(f"Saved as {results}.md and .json", file=sys.stderr)
    return int(not all(row.get("Met", True) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
