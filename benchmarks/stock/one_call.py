"""Repeat one call in a fresh LiteRT: python -m benchmarks.stock.one_call FOLDER CALL

Prints its latency and memory as JSON, and leaves its outputs in FOLDER/answer.npz.
"""

import json
import statistics
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.stock.models import started
from benchmarks.stock.profile import TIMING_SECONDS, resident

if __name__ == "__main__":
    folder, call = map(Path, sys.argv[1:])
    inputs = dict(np.load(call))
    with started("litert") as model:
        before = resident(model.pid, "VmRSS")
        model.load(folder)
        seconds: list[float] = []
        while sum(seconds) < TIMING_SECONDS:
            outputs = model(**inputs)
            seconds.append(model.seconds)
        memory = resident(model.pid, "VmHWM") - before
    np.savez(folder / "answer.npz", allow_pickle=False, **outputs)
    # By pairs: malloc hands large outputs' pages back on every other call, so single calls have two typical times.
    pairs = [statistics.mean(pair) for pair in pairwise(seconds[1:])]
    print(json.dumps({"latency": statistics.median(pairs or seconds[-1:]), "memory": memory}))
