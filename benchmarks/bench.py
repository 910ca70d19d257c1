"""Runs either side of a comparison: `coldchain run`, or the official route."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.measuring import ROOT, CommandError, Measured, measure
from benchmarks.report import Row
from benchmarks.workloads import catalog
from coldchain.targets.tfjs import packages

PEERS = ROOT / "benchmarks" / "peers"
COLDCHAIN = [sys.executable, "-m", "coldchain"]
MAIN_FILE = {"tfjs": "model.json", "tflite": "model.tflite"}
CALIBRATION_EXAMPLES = 8


def targets(format: str, modes: Sequence[str], **options: Any) -> dict[str, Any]:
    return {f"{format}-{mode}": {"format": format, "quantize": mode, **options} for mode in modes}


def examples_for(modes: Sequence[str]) -> int:
    return CALIBRATION_EXAMPLES if "int8" in modes else 1


class Bench:
    """Checkpoints and the official route's outputs stay in `folder` between runs. The rest is cleared for each job."""

    def __init__(self, folder: Path, ours_only: bool, resources: ExitStack) -> None:
        self.folder, self.ours_only, self.resources = folder, ours_only, resources
        self.scratch = folder / "scratch"
        # This process's own home holds the TF.js packages and nothing else. Each cold home is a copy of it.
        os.environ["COLDCHAIN_HOME"] = str(folder / "home")
        packages.setup()
        self.serverless = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
            "COLDCHAIN_HOME": str(self.scratch / "home"),
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
        }

    def workload(self, name: str, seed: int = 0) -> catalog.Workload:
        return catalog.workload(name, self.folder / "workloads", seed)

    def go_cold(self) -> None:
        """Forget every cached stage and every release."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        shutil.copytree(self.folder / "home", self.scratch / "home", symlinks=True)

    def write_config(self, config: dict[str, Any], targets: dict[str, Any]) -> Path:
        path = self.scratch / f"{config['name']}.yaml"
        path.write_text(json.dumps(config | {"targets": targets, "publish": {"to": "releases"}}, indent=2))
        return path

    def ours(self, *arguments: Path | str, server: bool = True) -> Measured:
        environment = self.with_server if server else self.serverless
        os.sync()  # the checkpoint that was just written must not reach the disk on this command's time
        return measure([*COLDCHAIN, "run", *arguments, "--json"], environment)

    def released(self, name: str) -> Path:
        folder = self.scratch / "releases" / name
        return folder / str(json.loads((folder / "latest.json").read_text())["release"])

    def official_folder(self, workload: catalog.Workload, format: str) -> Path:
        return self.folder / "official" / workload.name / format

    def official(self, workload: catalog.Workload, format: str, modes: Sequence[str]) -> Measured:
        python = self.legacy_python if format == "tfjs" else sys.executable
        files = [workload.checkpoint, workload.examples(examples_for(modes)), self.official_folder(workload, format)]
        os.sync()
        return measure([python, PEERS / f"to_{format}.py", workload.reference, *files, *modes], self.serverless)

    def official_output(self, workload: catalog.Workload, format: str, mode: str) -> Path:
        """Converts only if no earlier job or run has."""
        folder = self.official_folder(workload, format) / mode
        if (folder / MAIN_FILE[format]).exists():
            return folder
        if format == "tfjs" and mode != "none":
            self.official_output(workload, format, "none")
            measure([self.legacy_python, PEERS / "quantize_tfjs.py", folder.parent, mode], self.serverless)
        else:
            self.official(workload, format, [mode])
        return folder

    @cached_property
    def legacy_python(self) -> Path:
        return _peers_python("legacy")

    @cached_property
    def quantizer_python(self) -> Path:
        return _peers_python("quantizer")

    @cached_property
    def with_server(self) -> dict[str, str]:
        """The environment that names a Prefect server on loopback, which starts on first use."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        url = f"http://127.0.0.1:{port}/api"

        def answers() -> bool:
            with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                return True
            return False

        environment = self.serverless | {"PREFECT_API_URL": url}
        command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
        self.resources.enter_context(service(command, environment, self.folder / "prefect.log", answers))
        return environment


Job = Callable[[Bench], Iterator[Row]]


def _peers_python(name: str) -> Path:
    """An environment with the peers' NAME-requirements.txt, unless BENCH_NAME_ENV names one that exists."""
    if existing := os.environ.get(f"BENCH_{name.upper()}_ENV"):
        return Path(existing).absolute() / "bin" / "python"
    folder, uv = ROOT / ".tools" / name, [sys.executable, "-m", "uv", "--quiet", "--system-certs"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", "3.11", folder], check=True)
    requirements = PEERS / f"{name}-requirements.txt"
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "-p", folder, "-r", requirements], check=True)
    return folder / "bin" / "python"


@contextmanager
def service(
    command: Sequence[str | Path], environment: dict[str, str], log: Path, is_ready: Callable[[], bool]
) -> Iterator[int]:
    """Keep a command running in the background. Yields its process id once it is ready."""
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 180
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise CommandError(f"A service did not start. See {log}")
                time.sleep(0.5)
            yield process.pid
        finally:
            process.terminate()
