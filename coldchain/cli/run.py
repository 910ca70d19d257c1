"""`coldchain run`."""

import gc
import json
import os
import signal
import sys
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, cast

import typer

from coldchain.core.errors import ConfigError

if TYPE_CHECKING:
    from coldchain.pipeline.outcome import Outcome
    from coldchain.pipeline.run import RerunFrom

# Spelt out again because the config's types take longer to import than `--help` may.
StageName = StrEnum("StageName", ["fetch", "convert", "freeze", "optimize", "quantize", "validate", "publish"])

Configs = Annotated[list[str], typer.Argument(metavar="CONFIG", help="YAML files, folders of them, or globs.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY.PATH=VALUE", help="Change a config value for this run.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show what the libraries print.")]


def run(
    configs: Configs,
    overrides: Overrides = None,
    rerun_from: Annotated[
        StageName | None, typer.Option(case_sensitive=False, help="Redo this stage and the later ones.")
    ] = None,
    no_publish: Annotated[bool, typer.Option("--no-publish", help="Convert and validate only.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON, and nothing else.")] = False,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")] = None,
    verbose: Verbose = False,
) -> None:
    """Convert, validate and publish models."""
    if verbose:
        os.environ["COLDCHAIN_VERBOSE"] = "1"
    if not os.environ.get("COLDCHAIN_VERBOSE"):
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        outcomes = _release(
            configs, overrides or [], cast("RerunFrom", str(rerun_from or "nothing")), not no_publish, dask
        )
    except KeyboardInterrupt:
        print("\nStopped. What was finished is in the cache.", file=sys.stderr, flush=True)
        os._exit(130)  # threads may be waiting to retry; the workers die with us

    from coldchain.cli.display import show_errors, show_results

    if as_json:
        print(json.dumps({"models": [json.loads(outcome.model_dump_json()) for outcome in outcomes]}, indent=2))
    else:
        show_results(outcomes)
    sys.stdout.flush()
    show_errors(outcomes)
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    raise typer.Exit(2 if any(outcome.bad_config for outcome in failed) else 1 if failed else 0)


def _release(
    configs: list[str], overrides: list[str], rerun_from: "RerunFrom", publish: bool, dask: str | None
) -> "list[Outcome]":
    gc.disable()  # imports make no garbage, and collecting takes a tenth of their time
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin on the workers' cores
    from coldchain.workers.pool import WorkerPool

    with WorkerPool() as pool:
        pool.warm(*["plain"] * (not dask))

        from coldchain.config import loading
        from coldchain.pipeline.run import shared_workers, started_early, watcher

        files = [str(file) for file in loading.find(configs)]
        if not dask:
            with suppress(ConfigError):  # the flow reports it
                shared_workers.set(started_early(pool, loading.load(files[0], overrides), alone=len(files) == 1))

        from coldchain.cli.display import ProgressDisplay
        from coldchain.flows.batch import BatchError, batch
        from coldchain.flows.release import failed, release
        from coldchain.flows.ui import orchestrated
        from coldchain.pipeline.outcome import ReleaseError

        gc.freeze()
        gc.enable()
        with ProgressDisplay() as display:
            watcher.set(display)
            try:
                if len(files) == 1 and not dask:
                    return [orchestrated(release)(files[0], overrides, (), rerun_from, publish)]
                return orchestrated(batch)(files, overrides, rerun_from, publish, dask or "")
            except ReleaseError as error:
                return [error.outcome]
            except BatchError as error:
                return error.outcomes
            except Exception as error:
                return [failed(file, overrides, error) for file in files]
