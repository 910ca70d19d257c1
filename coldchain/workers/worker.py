"""One worker process, seen from the flow."""

import itertools
import os
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any, TypeVar

from coldchain.core import progress
from coldchain.core.errors import ColdchainError, TransientError
from coldchain.core.redaction import redact
from coldchain.core.units import size_text
from coldchain.store.home import home
from coldchain.workers import system
from coldchain.workers.forking import Parent

T = TypeVar("T")

WATCH_SECONDS = 0.1
MEMORY_SHARE = 0.85
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "-1", "KERAS_BACKEND": "tensorflow"}


class MemoryCapError(ColdchainError):
    def __init__(self, cap: int) -> None:
        super().__init__(
            f"A worker was stopped at {size_text(cap)} of memory. Use smaller inputs, or a machine with more memory."
        )


def new_parent() -> Parent:
    def environment() -> dict[str, str]:
        # NumPy and SciPy each have a pool of spinning threads, which slow each other and other workers tenfold.
        defaults = {"TF_CPP_MIN_LOG_LEVEL": "1" if _is_verbose() else "3", "OPENBLAS_NUM_THREADS": "1"}
        return defaults | os.environ | ENVIRONMENT | {"COLDCHAIN_HOME": str(home())}

    return Parent("coldchain.workers.main", environment)


def _is_verbose() -> bool:
    return bool(os.environ.get("COLDCHAIN_VERBOSE"))


class Worker:
    """`kind` is what it imports while it waits: jax, tensorflow, keras, plain, or a module's name."""

    def __init__(self, parent: Parent, kind: str) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (open for as long as the worker lives)
        with theirs:
            self._process = parent.fork(kind, [theirs.fileno(), 2 if _is_verbose() else self._log.fileno()])
        self._alone = itertools.cycle([True] * 3 + [False])  # finding its children reads every process's entry

    @property
    def alive(self) -> bool:
        return not self._process.status.done()

    def call(self, function: Callable[..., T], arguments: tuple[Any, ...], deadline: float, memory_cap: int) -> T:
        try:
            self._connection.send((function, arguments))
            while (message := self._receive(deadline, memory_cap))[0] == "progress":
                progress.say(message[1])
        except BaseException as error:
            self.kill()
            if isinstance(error, EOFError | OSError):
                raise TransientError(self._last_words()) from None
            raise
        if message[0] == "error":
            raise message[1]
        result: T = message[1]
        return result

    def memory(self, alone: bool = False) -> int:
        return system.held_memory(self._process.pid, alone) if self._process.pid and self.alive else 0

    def default_memory_cap(self) -> int:
        return int(system.available_memory(held=self.memory()) * MEMORY_SHARE)

    def kill(self) -> None:
        """End it with all that it started, such as Node."""
        self._process.kill()

    def _receive(self, deadline: float, memory_cap: int) -> tuple[str, Any]:
        while time.monotonic() < deadline:
            if self._connection.poll(WATCH_SECONDS):
                message: tuple[str, Any] = self._connection.recv()
                return message
            if self.memory(alone=next(self._alone)) > memory_cap:
                raise MemoryCapError(memory_cap)
            if not self.alive:  # a child of its own may hold the connection open
                raise EOFError
        raise TransientError("The stage ran past its timeout. Raise `stages.<stage>.timeout` if it needs longer.")

    def _last_words(self) -> str:
        status = self._process.status.result()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        lines = [] if status == -signal.SIGKILL else self._log.read().decode(errors="replace").splitlines()[-3:]
        hint = "If this repeats, the machine may be out of memory; --verbose shows the worker's output."
        return redact("\n".join([f"A worker {how}. {hint}", *lines]))
