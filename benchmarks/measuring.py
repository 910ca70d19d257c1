"""The time and memory of a whole command."""

import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import psutil

ROOT = Path(__file__).resolve().parents[1]
SAMPLE_SECONDS = 0.1
MB = 1e6


class CommandError(Exception):
    """The message is the command, then the end of what it printed."""


@dataclass(frozen=True)
class Measured:
    seconds: float
    samples: list[tuple[float, int]]  # the time of day, and resident bytes
    stdout: str

    @property
    def memory(self) -> int:
        return max(size for _, size in self.samples)

    def memory_between(self, start: float, end: float) -> int:
        """The samples on either side count too, so that a short stretch has some."""
        before = [size for at, size in self.samples if at < start][-1:]
        after = [size for at, size in self.samples if at > end][:1]
        return max(before + [size for at, size in self.samples if start <= at <= end] + after)


def tree_memory(root: psutil.Process) -> int:
    """Resident bytes of a process and its descendants. Pages that two of them share count twice."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total


def measure(command: Sequence[str | Path], environment: Mapping[str, str], watch: int | None = None) -> Measured:
    """Memory is that of the command's process tree, or of the tree under the process id `watch`."""
    samples: list[tuple[float, int]] = []
    finished = Event()

    def sample(root: psutil.Process) -> None:
        samples.append((time.time(), tree_memory(root)))
        while not finished.wait(SAMPLE_SECONDS):
            samples.append((time.time(), tree_memory(root)))

    # Files, not pipes: a pipe stays open for as long as any descendant lives.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=stdout, stderr=stderr)
        sampler = Thread(target=sample, args=[psutil.Process(watch or process.pid)], daemon=True)
        sampler.start()
        status = process.wait()
        seconds = time.perf_counter() - started
        finished.set()
        sampler.join()

        stdout.seek(0)
        stderr.seek(0)
        if status:
            said = f"{stdout.read()[-2000:]}\n{stderr.read()[-2000:]}".strip()
            raise CommandError(f"{shlex.join(map(str, command))} exited with {status}:\n{said}")
        return Measured(seconds, samples, stdout.read())
