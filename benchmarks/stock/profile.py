"""Load and call one model in a fresh process: python -m benchmarks.stock.profile RUNTIME FOLDER CALLS ANSWERS

Prints its error, load time, latency and memory as JSON. Each row of the arrays in CALLS is one call.
"""

import json
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.stock.models import started
from coldchain.core.differences import relative_error

TIMING_SECONDS = 2.0


def resident(pid: int, field: str) -> int:
    """Bytes, from Linux's own accounts: VmRSS is now, and VmHWM the peak."""
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(kilobytes)


def profile(runtime: str, folder: Path, calls: Path, answers: Path) -> dict[str, float]:
    inputs, wanted = dict(np.load(calls)), np.load(answers)
    with started(runtime) as model:
        before, start = resident(model.pid, "VmRSS"), time.perf_counter()
        model.load(folder)
        load_seconds = time.perf_counter() - start

        errors: list[float] = []
        seconds: list[float] = []
        while len(seconds) < len(wanted) or sum(seconds) < TIMING_SECONDS:
            row = len(seconds) % len(wanted)
            (answer,) = model(**{name: array[row : row + 1] for name, array in inputs.items()}).values()
            errors.append(relative_error(answer, wanted[row : row + 1]))
            seconds.append(model.seconds)
        return {
            "error": max(errors),
            "load": load_seconds,
            "latency": statistics.median(seconds[1:] or seconds),  # the first call also prepares the kernels
            "memory": resident(model.pid, "VmHWM") - before,
        }


if __name__ == "__main__":
    print(json.dumps(profile(sys.argv[1], *map(Path, sys.argv[2:]))))
