"""A child process that speaks JSON on its standard input and output, and ends when they close."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, cast

from coldchain.core.errors import TransientError


class Child:
    def __init__(self, title: str, command: Sequence[str], separator: bytes) -> None:
        self._title, self._separator = title, separator
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (lives as long as the process)
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._input, self._output = cast("tuple[IO[bytes], IO[bytes]]", (self.process.stdin, self.process.stdout))
        self._received = bytearray()

    def send(self, message: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # `receive` says why
            self._input.write(json.dumps(message).encode() + self._separator)
            self._input.flush()

    def receive(self) -> Any:
        searched = 0
        while (end := self._received.find(self._separator, searched)) < 0:
            searched = len(self._received)
            self._received += self._output.read1(1 << 20)  # type: ignore[attr-defined]
            if len(self._received) == searched:
                status = self.process.wait()
                self._log.seek(0)
                words = self._log.read()[-800:].decode(errors="replace").strip()
                raise TransientError(f"{self._title} ended with status {status}. {words}".strip())
        message = json.loads(self._received[:end])
        del self._received[: end + 1]
        return message

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._input.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(3)
        self.process.kill()
        self.process.wait()
        self._output.close()
        self._log.close()
