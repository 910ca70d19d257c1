"""The Prefect server that is configured, or else one of our own on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, get_current_settings, temporary_settings

from coldchain.core.errors import ColdchainError
from coldchain.flows import ui
from coldchain.store.home import home
from coldchain.workers import system

HOST = "127.0.0.1"
SERVER = (sys.executable, "-P", "-m", "prefect", "server", "start")
START_SECONDS = 300  # the first start builds the database
STOP_SECONDS = 10


@contextmanager
def connected(port: int) -> Iterator[str]:
    """Yields the UI's address."""
    settings = get_current_settings()
    if settings.api.url:
        yield settings.ui_url or settings.api.url
        return
    with _started(_free(port)) as url, temporary_settings({PREFECT_API_URL: f"{url}/api", PREFECT_UI_URL: url}):
        os.environ[ui.SERVED_FOLDER] = str(home("prefect") / "ui" / "v2")  # Prefect serves it as /v2
        yield url


@contextmanager
def _started(port: int) -> Iterator[str]:
    url, folder = f"http://{HOST}:{port}", home("prefect")
    environment = os.environ | {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_UI_API_URL": "/api",  # the same through a tunnel
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url,  # by default, any web page could start runs
        "DO_NOT_TRACK": "1",
    }
    with (folder / "server.log").open("wb") as log:
        server = subprocess.Popen(
            [*SERVER, f"--host={HOST}", f"--port={port}", "--analytics-off"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # it has to outlive Ctrl-C, for the schedules to be paused
        )
    lifeline = system.Lifeline(server.pid)  # but not outlive us
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(url):
            if server.poll() is not None or time.monotonic() > deadline:
                raise ColdchainError(f"The Prefect server did not start. See {log.name}, or set PREFECT_API_URL.")
            time.sleep(0.2)
        yield url
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(STOP_SECONDS)
        server.kill()
        server.wait()
        lifeline.release()


def _answers(url: str) -> bool:
    try:
        return httpx.get(f"{url}/api/health", trust_env=False, verify=False).is_success  # plain HTTP: load no CAs
    except httpx.TransportError:
        return False


def _free(preferred: int) -> int:
    try:
        listener = socket.create_server((HOST, preferred))
    except OSError:
        listener = socket.create_server((HOST, 0))
    with listener:
        return int(listener.getsockname()[1])
