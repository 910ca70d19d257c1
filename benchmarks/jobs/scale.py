"""A model over protobuf's 2 GB limit, and how cost grows with weights, layers and examples."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.bench import Bench, targets
from benchmarks.jobs.marks import SEEDED_BUDGET
from benchmarks.jobs.published import size_of
from benchmarks.jobs.running import call_config
from benchmarks.measuring import MB
from benchmarks.report import Row, cost, stage_rows


def over_2gb(bench: Bench, target: dict[str, Any], most_mb: int | None = None) -> Iterator[Row]:
    job = f"encoder_3gb to {', '.join(target)}"
    ours = bench.ours(bench.write_config(bench.workload("encoder_3gb").config(), target))
    row = {"table": "Over 2 GB", "Job": job, **cost(ours), "Released MB": size_of(bench.released("encoder_3gb")) / MB}
    yield row | ({"At most": most_mb, "Met": ours.memory / MB <= most_mb} if most_mb else {})
    yield from stage_rows(job, ours)


def tenfold(bench: Bench, job: str, name: str, examples: int = 8, **options: Any) -> Iterator[Row]:
    workload = bench.workload(name)
    both = targets("tfjs", ["uint8"], backends=["wasm"], **options) | targets("tflite", ["int8"], **options)
    ours = bench.ours(bench.write_config(workload.config(examples), both))
    size = workload.checkpoint.stat().st_size / MB
    yield {"table": "Growth", "Job": job, "Checkpoint MB": size, "Examples": examples, **cost(ours)}
    yield from stage_rows(job, ours)


def many_nodes(bench: Bench, name: str) -> Iterator[Row]:
    ours = bench.ours(bench.write_config(call_config(bench, bench.workload(name)), targets("tflite", ["none"])))
    (written,) = (run for run in json.loads(ours.stdout)["models"][0]["stages"] if run["stage"] == "quantize")
    (target,) = json.loads((bench.released(name) / "manifest.json").read_text())["targets"].values()
    until_written = written["started"] + written["seconds"] - ours.samples[0][0]
    yield {
        "table": "Large graphs",
        "Job": name,
        "Nodes": target["nodes_before"],
        "Until written": until_written,
        **cost(ours),
    }
    yield from stage_rows(name, ours)


OVER_2GB = {
    "tfjs-uint8": partial(
        over_2gb, target=targets("tfjs", ["uint8"], backends=["cpu"], max_error=SEEDED_BUDGET), most_mb=8000
    ),
    "tflite-none": partial(over_2gb, target=targets("tflite", ["none"])),
    "tflite-dynamic": partial(over_2gb, target=targets("tflite", ["dynamic"], max_error=SEEDED_BUDGET)),
    "saved_model": partial(over_2gb, target=targets("saved_model", ["none"])),
}

GROWTH = {
    "base": partial(tenfold, job="a small encoder", name="encoder_1x"),
    "weights": partial(tenfold, job="10 times the weights", name="encoder_wide"),
    "layers": partial(tenfold, job="10 times the layers, within its budget", name="encoder_deep", max_error=0.2),
    "search": partial(tenfold, job="10 times the layers, with a precision search", name="encoder_deep"),
    "examples": partial(tenfold, job="10 times the examples", name="encoder_1x", examples=80),
    **{f"nodes/{name}": partial(many_nodes, name=name) for name in ("unrolled", "smollm2_step", "maxim_small")},
}
