"""One page in headless Chromium, driven over its DevTools pipe."""

import itertools
import os
import shutil
import tempfile
from typing import Any

import psutil

from coldchain.core.errors import ColdchainError, TransientError
from coldchain.targets.web.pipes import Child

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
FLAGS = (
    *("--headless", "--remote-debugging-pipe", "--no-first-run", "--no-proxy-server", "--disable-quic"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # Software rendering gives the same answers on every machine, however long one shader takes.
    *("--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-gpu-watchdog"),
    *("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"),
)


def find(backend: str) -> str:
    if found := next(filter(None, map(shutil.which, NAMES)), None):
        return found
    raise ColdchainError(
        f"The {backend} backend is validated in Chromium, which is not on the PATH. "
        f"Install it (`apt install chromium`), or take `{backend}` out of `backends`."
    )


def _resident(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.NoSuchProcess:  # a spare renderer may end at any time
        return 0


class Chromium:
    def __init__(self, backend: str = "webgl") -> None:
        self._profile = tempfile.TemporaryDirectory(prefix="coldchain-chromium-", ignore_cleanup_errors=True)
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # Chromium has no sandbox for root
        command = [find(backend), *FLAGS, *as_root, f"--user-data-dir={self._profile.name}"]
        # Chromium reads commands from descriptor 3 and answers on 4.
        self._child = Child("Chromium", ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", *command], b"\0")
        self._ids = itertools.count(1)
        self._page: dict[str, str] = {}
        target = self.command("Target.createTarget", url="about:blank")["targetId"]
        self._page = self.command("Target.attachToTarget", targetId=target, flatten=True)
        self.command("Inspector.enable")

    def command(self, method: str, **params: Any) -> Any:
        number = next(self._ids)
        self._child.send({"id": number, "method": method, "params": params, **self._page})
        reply = self._reply(number)
        if "error" in reply:
            raise TransientError(f"Chromium refused {method}: {reply['error']['message']}")
        return reply["result"]

    def visit(self, url: str) -> None:
        self.command("Page.navigate", url=url)  # answers once the new page has replaced the old
        self.evaluate("new Promise((done) => (document.readyState == 'complete' ? done() : onload = () => done()))")

    def evaluate(self, expression: str) -> Any:
        reply = self.command("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        if "exceptionDetails" in reply:
            raise TransientError(f"A script failed in Chromium: {reply['result'].get('description')}")
        return reply["result"].get("value")

    def gpu_process(self) -> int:
        return next(iter(self._processes("GPU")), self._child.process.pid)

    def page_process(self) -> int:
        """Chromium has several renderers and does not say which is the page's. It is the one that grows with it."""
        renderers = self._processes("renderer")
        before = {renderer: _resident(renderer) for renderer in renderers}
        self.evaluate("void (window.ballast ??= []).push(new Uint8Array(2 ** 26).fill(1))")
        return max(renderers, key=lambda renderer: _resident(renderer) - before[renderer])

    def _processes(self, kind: str) -> list[int]:
        page, self._page = self._page, {}
        processes = self.command("SystemInfo.getProcessInfo")["processInfo"]
        self._page = page
        return [int(each["id"]) for each in processes if each["type"] == kind]

    def close(self) -> None:
        self._child.close()
        self._profile.cleanup()

    def _reply(self, number: int) -> Any:
        while (message := self._child.receive()).get("id") != number:
            if message.get("method") == "Inspector.targetCrashed":
                raise TransientError("Chromium's page crashed, which it does when it runs out of memory.")
        return message
