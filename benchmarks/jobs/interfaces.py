"""The other ways in. The first five release one mid-sized encoder to TF.js and TFLite."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import COLDCHAIN, Bench, service, targets
from benchmarks.jobs.devices import config_of
from benchmarks.jobs.marks import SEEDED_BUDGET
from benchmarks.measuring import ROOT, Measured, measure
from benchmarks.pretrained.catalog import CATALOG
from benchmarks.report import Row, cost, stage_rows

MODEL = "encoder_odd"
TARGETS = targets("tfjs", ["float16"]) | targets("tflite", ["dynamic"], max_error=SEEDED_BUDGET)
PREFECT = [sys.executable, "-m", "prefect"]


def row(job: str, measured: Measured) -> Row:
    return {"table": "Other ways in", "Job": job, **cost(measured)}


def with_stages(job: str, measured: Measured) -> list[Row]:
    return [row(job, measured), *stage_rows(job, measured)]


def config(bench: Bench, seed: int = 0) -> Path:
    return bench.write_config(bench.workload(MODEL, seed).config(), TARGETS)


def nightly(bench: Bench) -> Iterator[Row]:
    yield from with_stages("command line, with a server", bench.ours(config(bench)))
    yield from with_stages("then a new checkpoint of the same architecture", bench.ours(config(bench, seed=1)))


def no_server(bench: Bench) -> Iterator[Row]:
    yield from with_stages("command line, no server", bench.ours(config(bench), server=False))


def python_api(bench: Bench) -> Iterator[Row]:
    program = "import sys, coldchain; coldchain.run(sys.argv[1])"
    measured = measure([sys.executable, "-c", program, config(bench)], bench.serverless)
    bench.released(MODEL)
    yield row("Python API, no server", measured)


def deployment(bench: Bench) -> Iterator[Row]:
    """From asking for a run until it ends, so the time includes the wait for the runner's next poll."""
    serve, log = [*COLDCHAIN, "serve", str(config(bench))], bench.scratch / "serve.log"
    with service(serve, bench.with_server, log, is_ready=lambda: "Prefect UI" in log.read_text()) as pid:
        command = [*PREFECT, "deployment", "run", f"release/{MODEL}", "--watch", "--watch-interval", "1"]
        measured = measure(command, bench.with_server, watch=pid)
    bench.released(MODEL)
    yield row("a deployment's run", measured)


def orbax(bench: Bench) -> Iterator[Row]:
    import orbax.checkpoint as ocp

    workload, folder = bench.workload(MODEL), bench.scratch / "orbax"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, workload.weights())
    source = {"source": {"checkpoint": str(folder), "model": workload.reference}}
    yield from with_stages("an Orbax checkpoint", bench.ours(bench.write_config(workload.config() | source, TARGETS)))


def ranker(bench: Bench) -> Iterator[Row]:
    folder = bench.folder / "workloads" / "ranker"
    if not (folder / "examples.npz").exists():
        measure([sys.executable, ROOT / "benchmarks" / "workloads" / "ranker.py", folder], bench.serverless)
    model = {"name": "ranker", "source": {"saved_model": f"{folder}/model"}, "examples": f"{folder}/examples.npz"}
    measured = bench.ours(bench.write_config(model, targets("saved_model", ["none"])))
    yield from with_stages("a ranker's SavedModel", measured)


def keras_file(bench: Bench) -> Iterator[Row]:
    wanted = targets("tfjs", ["float16"]) | targets("tflite", ["none"])
    yield from with_stages("a Keras file", bench.ours(bench.write_config(config_of(bench, "convnext"), wanted)))


def hub(bench: Bench) -> Iterator[Row]:
    """The time includes the download."""
    model = CATALOG["minilm"].config("minilm", bench.scratch)
    yield from with_stages("an hf:// source", bench.ours(bench.write_config(model, targets("tflite", ["none"]))))


JOBS = {job.__name__: job for job in (nightly, no_server, python_api, deployment, orbax, ranker, keras_file, hub)}
