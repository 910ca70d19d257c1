"""One way to load and call a model in each runtime, as that runtime's own documentation has it."""

import base64
import json
import os
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coldchain.targets.tfjs import packages

Array = NDArray[Any]
Arrays = dict[str, Array]


def stacked(rows: list[Arrays]) -> Arrays:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


class Stock(ABC):
    """A runtime that is imported and ready to load one model."""

    seconds: float  # that the last call took

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.resources = ExitStack()

    @abstractmethod
    def load(self, folder: Path) -> None: ...

    @abstractmethod
    def __call__(self, **inputs: Array) -> Arrays: ...


class LiteRt(Stock):
    def __init__(self) -> None:
        from ai_edge_litert.interpreter import Interpreter

        super().__init__()
        self.open = Interpreter

    def load(self, folder: Path) -> None:
        self.interpreter = self.open(model_path=str(folder / "model.tflite"))
        self.interpreter.allocate_tensors()
        self.signature = self.interpreter.get_signature_runner("serving_default")

    def __call__(self, **inputs: Array) -> Arrays:
        started = time.perf_counter()
        outputs: Arrays = self.signature(**inputs)
        self.seconds = time.perf_counter() - started
        return outputs


class TensorFlow(Stock):
    def __init__(self) -> None:
        import tensorflow as tf

        super().__init__()
        self.tf = tf

    def load(self, folder: Path) -> None:
        self.model = self.tf.saved_model.load(str(folder))

    def __call__(self, **inputs: Array) -> Arrays:
        tensors = {name: self.tf.constant(array) for name, array in inputs.items()}
        started = time.perf_counter()
        outputs = self.model.signatures["serving_default"](**tensors)
        self.seconds = time.perf_counter() - started
        return {name: tensor.numpy() for name, tensor in outputs.items()}


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


class FileServer(ThreadingHTTPServer):
    request_queue_size = 1024  # TF.js asks for every shard at once


class Tfjs(Stock):
    """`loadGraphModel(url)` in Node, with the files served on loopback."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        command = ["node", str(Path(__file__).with_name("tfjs.cjs")), backend]
        environment = os.environ | {"NODE_PATH": str(packages.setup().parent)}
        pipe = subprocess.PIPE
        self.node = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
        self.resources.enter_context(self.node)
        self.pid = self.node.pid
        self.ask("start")

    def load(self, folder: Path) -> None:
        server = self.resources.enter_context(FileServer(("127.0.0.1", 0), partial(QuietFiles, directory=str(folder))))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.resources.callback(server.shutdown)
        self.ask("load", url=f"http://127.0.0.1:{server.server_port}/model.json")

    def __call__(self, **inputs: Array) -> Arrays:
        packed = {
            name: {"dtype": array.dtype.name, "shape": array.shape, "data": base64.b64encode(array.tobytes()).decode()}
            for name, array in inputs.items()
        }
        reply = self.ask("call", inputs=packed)
        self.seconds = reply["seconds"]
        return {
            name: np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"])
            for name, tensor in reply["outputs"].items()
        }

    def ask(self, request: str, **fields: Any) -> dict[str, Any]:
        assert self.node.stdin and self.node.stdout
        print(json.dumps({"request": request, **fields}), file=self.node.stdin, flush=True)
        reply: dict[str, Any] = json.loads(self.node.stdout.readline() or '{"error": "Node exited"}')
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply


@contextmanager
def started(runtime: str) -> Iterator[Stock]:
    """`litert`, `tensorflow`, or a backend of TF.js."""
    stock = LiteRt() if runtime == "litert" else TensorFlow() if runtime == "tensorflow" else Tfjs(runtime)
    with stock.resources:
        yield stock
