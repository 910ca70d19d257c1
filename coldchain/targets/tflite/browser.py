"""Stock LiteRT.js in headless Chromium: on wasm, and with the real GPU delegate on WebGPU in software."""

import base64
import json
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from coldchain.core.errors import ColdchainError, GateError
from coldchain.store.arrays import Array, Arrays
from coldchain.store.home import scratch
from coldchain.targets.base import Answer, Runtime
from coldchain.targets.tflite import MAIN_FILE, delegation, packages
from coldchain.targets.web.chromium import Chromium
from coldchain.targets.web.serving import Site

PAGE = Path(__file__).parent / "js" / "litert.html"
ACCELERATORS = {"browser": "wasm", "gpu": "webgpu"}


class LiteRTJS(Runtime):
    version = packages.VERSION

    def __init__(self, backend: str) -> None:
        self.backend = backend
        with ExitStack() as exits:
            self._inputs = exits.enter_context(scratch())
            self._site = exits.enter_context(Site(PAGE, {"litert": packages.setup(), "inputs": self._inputs}))
            self._browser = exits.enter_context(closing(Chromium(backend)))
            self._start()
            self._exits = exits.pop_all()

    @property
    def pid(self) -> int:
        return self._browser.gpu_process() if self.backend == "gpu" else self._browser.page_process()

    def load(self, folder: Path) -> None:
        if self._has_failed:  # an abort leaves the wasm module in no known state
            self._start()
        self._site.folders["model"] = folder
        reply = self._exchange(method="load", location=f"model/{MAIN_FILE}")
        # A model counts as fully accelerated also when XNNPACK takes what the GPU leaves.
        if refused := delegation.refusals(reply["log"]):
            raise GateError(delegation.explained(refused, folder / MAIN_FILE))
        self._require("load", reply)
        if self.backend == "gpu" and not reply["whole"]:
            raise GateError(f"The GPU delegate does not take the whole graph. {delegation.complaints(reply['log'])}")

    def call(self, entry: str, inputs: Arrays) -> Answer:
        sent = {name: self._send(number, np.asarray(array)) for number, (name, array) in enumerate(inputs.items())}
        reply = self._exchange(method="call", entry=entry, inputs=sent)
        self._require("run", reply)
        return Answer({name: _decode(**output) for name, output in reply["outputs"].items()}, reply["seconds"])

    def close(self) -> None:
        self._exits.close()

    def _start(self) -> None:
        self._browser.visit(self._site.url)
        if error := self._exchange(method="start", accelerator=ACCELERATORS[self.backend]).get("error"):
            raise ColdchainError(
                f"{packages.TITLE} does not start for the {self.backend} backend: {error}. "
                f"Install a current Chromium, or take `{self.backend}` out of `backends`."
            )

    def _exchange(self, **request: Any) -> Any:
        reply = self._browser.evaluate(f"answer(JSON.parse({json.dumps(json.dumps(request))}))")
        self._has_failed: bool = "error" in reply
        return reply

    def _require(self, action: str, reply: Any) -> None:
        if "error" in reply:
            words = f"{reply['error']} {delegation.complaints(reply['log'])}".strip()
            raise GateError(f"LiteRT.js cannot {action} the model: {words}")

    def _send(self, number: int, array: Array) -> dict[str, Any]:
        array.tofile(self._inputs / str(number))
        return {"dtype": array.dtype.name, "shape": array.shape, "location": f"inputs/{number}"}


def _decode(dtype: str, shape: list[int], data: str) -> Array:
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
