"""Have `coldchain serve`, and then a work pool, release a model from the working folder. Usage: CONFIG"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent
PATIENCE = 600


@contextmanager
def running(program: str, *arguments: str, stdout: int | None = None) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([BIN / program, *arguments], stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def prefect(*arguments: str) -> None:
    subprocess.run([BIN / "prefect", "--no-prompt", *arguments], check=True, timeout=PATIENCE)


def main(config: str) -> None:
    os.environ |= {"PREFECT_HOME": f"{os.environ['COLDCHAIN_HOME']}/client", "COLDCHAIN_PROJECT": str(Path.cwd())}
    os.environ |= {"DO_NOT_TRACK": "1"}
    with running("coldchain", "serve", config, "--port=0", stdout=subprocess.PIPE) as serving:
        assert serving.stdout
        name = next(serving.stdout).partition(":")[0]
        os.environ["PREFECT_API_URL"] = f"{next(serving.stdout).split()[-1]}/api"
        prefect("deployment", "run", f"release/{name}", "--watch")
        prefect("work-pool", "create", "coldchain", "--type", "process")
        prefect("deploy", "--all", "--prefect-file", "deployments/prefect.yaml")
        with running("prefect", "worker", "start", "--pool", "coldchain"):
            prefect("deployment", "run", "release/on-request", "--param", f"config={config}", "--watch")


if __name__ == "__main__":
    main(sys.argv[1])
