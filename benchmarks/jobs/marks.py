"""All of `coldchain run`, validation and publishing included, against an official route that only converts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.bench import Bench, Job, examples_for, targets
from benchmarks.measuring import MB, Measured
from benchmarks.report import Row, cost, stage_rows
from coldchain.store import blobs

REPEATS = (1, 2, 3)  # of the runs that take only seconds, and so vary most with the machine's load
SEEDED_BUDGET = 1.0  # seeded weights give nearly one answer to all inputs, so the default would start a search


@dataclass(frozen=True)
class Mark:
    faster: float
    memory: float | None = None  # the most that ours may take, as a share of the official route's

    def judge(self, job: str, ours: Measured, official: list[Measured]) -> Row:
        """The official side may be several commands, run one after another."""
        row = {"table": "Whole commands, beside the official route", "Job": job, **cost(ours)}
        if not official:
            return row
        seconds, memory = sum(each.seconds for each in official), max(each.memory for each in official)
        faster, share = seconds / ours.seconds, ours.memory / memory
        return row | {
            "Official seconds": seconds,
            "Official peak MB": memory / MB,
            "Times faster": faster,
            "Mark": self.faster,
            "Share of memory": share,
            "At most": self.memory,
            "Met": faster >= self.faster and (self.memory is None or share <= self.memory),
        }


def convert(
    bench: Bench,
    name: str,
    format: str,
    mark: Mark,
    modes: tuple[str, ...] = ("none",),
    again: Mark | None = None,
    nightly: Mark | None = None,
) -> Iterator[Row]:
    job, workload = f"{name} to {format}", bench.workload(name)
    wanted = targets(format, modes, **({"max_error": SEEDED_BUDGET} if len(modes) > 1 else {}))
    config = bench.write_config(workload.config(examples_for(modes)), wanted)
    ours = bench.ours(config)
    official = [] if bench.ours_only else [bench.official(workload, format, modes)]
    yield mark.judge(job, ours, official)
    yield from stage_rows(job, ours)
    if again:
        ours = median(bench.ours(config) for _ in REPEATS)
        yield again.judge(f"{job}, nothing changed", ours, official)
        yield from stage_rows(f"{job}, nothing changed", ours)
    if nightly:
        ours = median(new_checkpoint(bench, name, seed, wanted) for seed in REPEATS)
        yield nightly.judge(f"{job}, a new checkpoint", ours, official)
        yield from stage_rows(f"{job}, a new checkpoint", ours)


def new_checkpoint(bench: Bench, name: str, seed: int, wanted: dict[str, Any]) -> Measured:
    workload = bench.workload(name, seed)
    blobs.sha256(workload.checkpoint)  # in the page cache, as it is when training has just written it
    return bench.ours(bench.write_config(workload.config(), wanted))


def median(runs: Iterable[Measured]) -> Measured:
    ordered = sorted(runs, key=lambda run: run.seconds)
    return ordered[len(ordered) // 2]


def batch(bench: Bench) -> Iterator[Row]:
    """Twenty small models of different shapes: half to TF.js and half to TFLite."""
    models = [(bench.workload(f"cnn_{n}"), ("tfjs", "tflite")[n % 2]) for n in range(20)]
    ours = bench.ours(*(bench.write_config(each.config(), targets(format, ["none"])) for each, format in models))
    official = [] if bench.ours_only else [bench.official(each, format, ["none"]) for each, format in models]
    yield Mark(5).judge("20 small models", ours, official)
    yield from stage_rows("20 small models", ours)


JOBS: dict[str, Job] = {
    "small_cnn/tfjs": partial(convert, name="small_cnn", format="tfjs", mark=Mark(1)),
    "small_cnn/tflite": partial(convert, name="small_cnn", format="tflite", mark=Mark(1), nightly=Mark(2, 1 / 2)),
    "resnet50/tfjs": partial(convert, name="resnet50", format="tfjs", mark=Mark(3, 1 / 2), nightly=Mark(8, 1 / 4)),
    "resnet50/tflite": partial(
        convert, name="resnet50", format="tflite", mark=Mark(3, 1), modes=("none", "float16", "dynamic", "int8")
    ),
    "encoder_base/tfjs": partial(
        convert, name="encoder_base", format="tfjs", mark=Mark(5, 1 / 4), again=Mark(15), nightly=Mark(9, 1 / 8)
    ),
    "encoder_base/tflite": partial(
        convert, name="encoder_base", format="tflite", mark=Mark(2.5, 1 / 2), nightly=Mark(5, 1 / 4)
    ),
    "batch": batch,
}
