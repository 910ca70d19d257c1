"""The workers' parent, and each worker: import one framework, then run the calls that arrive."""

import gc
import importlib
import os
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from coldchain.core import progress
from coldchain.core.errors import explain
from coldchain.core.redaction import redact
from coldchain.workers import forking, system

SHARED = ("coldchain.pipeline.stages", "coldchain.validation.observing")
PRELOADS = {
    "plain": (),
    "trials": (),
    "jax": ("coldchain.sources.jax.session", "flax.linen"),
    "tensorflow": ("coldchain.tensorflow.freezing", "coldchain.tensorflow.grappler"),
    "keras": ("tensorflow", "keras"),
}


def serve(kind: str, calls: int, log: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)
    os.set_inheritable(calls, False)
    system.sacrifice_first()
    _preload(PRELOADS.get(kind.partition(" ")[0], (kind,)))
    connection, sending = Connection(calls), threading.Lock()

    def send(tag: str, payload: object) -> None:
        with sending:
            connection.send((tag, payload))

    progress.listener.set(lambda text: send("progress", redact(text)))
    while True:
        try:
            function, arguments = connection.recv()
            send("result", function(*arguments))
        except (Exception, SystemExit) as error:
            print(redact(traceback.format_exc()), file=sys.stderr)
            send("error", explain(error))
        gc.collect(0)  # graphs are cycles, and may hold large arrays


def _preload(modules: tuple[str, ...]) -> None:
    gc.disable()  # imports make no garbage, and collecting takes a tenth of their time
    with suppress(ImportError):  # the call that needs the module will report it
        for module in modules:
            importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(1_000_000, 10, 10)  # by default, a third of the time on a large graph goes to collecting
    gc.enable()


if __name__ == "__main__":
    sys.path += [folder for folder in sys.argv[2:] if folder not in sys.path]
    _preload(SHARED)
    own_kind, descriptors = forking.fork_on_request(socket.socket(fileno=int(sys.argv[1])))
    serve(own_kind, *descriptors)
