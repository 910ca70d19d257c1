"""Stock TF.js: the wasm and cpu backends in Node, and WebGL and WebGPU in headless Chromium."""

import base64
import json
from abc import abstractmethod
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from coldchain.core.errors import GateError
from coldchain.store.arrays import Array, Arrays
from coldchain.targets.base import Answer, Runtime
from coldchain.targets.tfjs import dtypes, packages, reading
from coldchain.targets.tfjs.options import IN_BROWSER
from coldchain.targets.web import npm
from coldchain.targets.web.chromium import Chromium
from coldchain.targets.web.pipes import Child
from coldchain.targets.web.serving import Site


def start(backend: str, in_browser: bool = False) -> "Session":
    runtime = InChromium(backend) if in_browser or backend in IN_BROWSER else InNode(backend)
    try:
        runtime.version = runtime.ask(method="start", backend=backend)["version"]
    except BaseException:
        runtime.close()
        raise
    return runtime


class Session(Runtime):
    """The other end is `Session` in js/session.cjs."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._locations: dict[str, str] = {}

    @abstractmethod
    def exchange(self, request: dict[str, Any]) -> Any: ...

    @abstractmethod
    def locate(self, file: Path) -> str: ...

    def ask(self, **request: Any) -> Any:
        reply = self.exchange(request)
        if "error" in reply:
            raise GateError(f"TF.js ({self.backend}) failed to {request['method']} the model: {reply['error']}")
        return reply

    def load(self, folder: Path) -> None:
        self._locations = {entry: self.locate(file) for entry, file in reading.entry_files(folder).items()}
        self.ask(method="load", location=next(iter(self._locations.values())), isTrial=self.is_trial)

    def keep_for_trials(self) -> bool:
        if not self.is_trial:
            self.ask(method="keep", location=next(iter(self._locations.values())))
        return True

    def call(self, entry: str, inputs: Arrays) -> Answer:
        reply = self._run("call", entry, inputs)
        return Answer({name: _decode(**output) for name, output in reply["outputs"].items()}, reply["seconds"])

    def extremes(self, entry: str, inputs: Arrays) -> dict[str, tuple[float, str]]:
        """Over every tensor of one call: the most numbers, the largest float, and an integer that float32 lacks."""
        return {kind: (amount, node) for kind, (amount, node) in self._run("measure", entry, inputs).items()}

    def _run(self, method: str, entry: str, inputs: Arrays) -> Any:
        encoded = {name: _encode(name, np.asarray(array)) for name, array in inputs.items()}
        return self.ask(method=method, location=self._locations[entry], inputs=encoded)


class InNode(Session):
    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        node = npm.program("node", "TF.js")
        command = [node, str(packages.SCRIPTS / "node.cjs"), str(packages.setup()), backend]
        self._child = Child("Node.js", command, b"\n")

    @property
    def pid(self) -> int:
        return self._child.process.pid

    def exchange(self, request: dict[str, Any]) -> Any:
        self._child.send(request)
        return self._child.receive()

    def locate(self, file: Path) -> str:
        return str(file.absolute())

    def close(self) -> None:
        self._child.process.kill()  # or it would first free its heap piece by piece
        self._child.close()


class InChromium(Session):
    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        self._site = Site(packages.SCRIPTS / "webgl.html", packages.served())
        self._browser = Chromium(backend)
        self._browser.visit(self._site.url)

    @property
    def pid(self) -> int:
        """Textures lie in the GPU process."""
        return self._browser.gpu_process()

    def exchange(self, request: dict[str, Any]) -> Any:
        return self._browser.evaluate(f"session.answer(JSON.parse({json.dumps(json.dumps(request))}))")

    def locate(self, file: Path) -> str:
        self._site.folders["model"] = file.parent
        return f"{self._site.url}model/{quote(file.name)}"

    def close(self) -> None:
        self._browser.close()
        self._site.server_close()


def _encode(name: str, array: Array) -> dict[str, Any]:
    if array.dtype.kind in "OSU":
        strings = [item.encode() if isinstance(item, str) else item for item in array.flat]
        return {"dtype": "string", "shape": array.shape, "data": [base64.b64encode(item).decode() for item in strings]}
    if not dtypes.fits(array):
        raise GateError(f"Input {name!r} holds integers beyond 32 bits, which TF.js does not have.")
    dtype = dtypes.narrow(array.dtype.name)
    return {"dtype": dtype, "shape": array.shape, "data": base64.b64encode(array.astype(dtype).tobytes()).decode()}


def _decode(dtype: str, shape: list[int], data: Any) -> Array:
    if dtype == "string":
        return np.array([base64.b64decode(item) for item in data], object).reshape(shape)
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
