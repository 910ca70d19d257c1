"""A worker: import one framework, then run the calls that arrive."""

import fcntl
import gc
import importlib
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from coldchain.core import progress
from coldchain.core.errors import explain
from coldchain.core.redaction import redact

PRELOADS = {
    "plain": ("coldchain.pipeline.stages",),
    "trials": (),
    "jax": ("coldchain.pipeline.stages", "coldchain.sources.jax.session", "flax.linen"),
    "tensorflow": (
        "coldchain.tensorflow.calling",
        "coldchain.pipeline.stages",
        "coldchain.tensorflow.freezing",
        "coldchain.tensorflow.grappler",
    ),
    "keras": ("coldchain.pipeline.stages", "tensorflow", "keras"),
}


def serve(kind: str, calls: int, lifeline: int) -> None:
    _die_with_parent(lifeline)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, the kernel picks us
    _preload(kind)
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


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill us and our children when the parent's end closes, however busy we are then."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        sys.exit()  # the parent had gone already


def _preload(kind: str) -> None:
    gc.disable()  # imports make no garbage, and collecting takes a tenth of their time
    with suppress(ImportError):  # the call that needs the module will report it
        for module in PRELOADS.get(kind, (kind, "coldchain.validation.observing")):
            importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)  # by default, a third of the time on a large graph goes to collecting
    gc.enable()


if __name__ == "__main__":
    sys.path += [folder for folder in sys.argv[4:] if folder not in sys.path]
    serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
