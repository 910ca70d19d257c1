"""Every call that depends on the operating system. Each has a means that any POSIX system offers."""

import os
import platform
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

PROC = Path("/proc")
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
PROCESSOR_FIELDS = ("model name", "flags", "CPU part", "Features")
SAMPLE_SECONDS = 0.002


class Lifeline:
    """Kills a process group when this process dies, however it dies and however busy the group is.

    A shell waits for the end of a pipe that only we hold open.
    """

    def __init__(self, group: int) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -s KILL -- -{group}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of the reach of Ctrl-C
        )

    def release(self) -> None:
        """Once the group has ended, since another may get its number."""
        with self._shell:
            self._shell.kill()


def sacrifice_first() -> None:
    """If memory runs out, Linux then kills this process and not its parent."""
    with suppress(OSError):
        (PROC / "self/oom_score_adj").write_text("1000")


def write_behind(descriptor: int) -> None:
    """Start writing a file to its disk, so that the `fsync` at the end has little to wait for."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def nameless_file(folder: Path) -> IO[bytes]:
    """With the group and permissions of a new file in that folder. Raises `OSError` anywhere but on Linux."""
    return os.fdopen(os.open(folder, getattr(os, "O_TMPFILE", os.O_DIRECTORY) | os.O_WRONLY, 0o666), "wb")


def path_of(file: IO[bytes]) -> Path:
    return PROC / f"{os.getpid()}/fd/{file.fileno()}"


def give_name(nameless: Path, name: Path) -> None:
    """Only with a folder's descriptor does Python follow the link, and an absolute path makes no use of it."""
    os.link(nameless, name, src_dir_fd=0)


def available_memory(held: int = 0) -> int:
    """`held` is what the processes that will use the memory have taken of it already."""
    limits = [file.read_text().strip() for file in CONTAINER_LIMITS if file.exists()]
    return min([psutil.virtual_memory().available + held, *(int(limit) for limit in limits if limit.isdigit())])


def held_memory(pid: int, alone: bool = False) -> int:
    """Of a process and all that it started. Linux tells mapped files apart, which it can drop by itself."""
    try:
        process = psutil.Process(pid)
        usages = [member.memory_info() for member in (process, *(() if alone else process.children(recursive=True)))]
    except psutil.NoSuchProcess:
        return 0
    return sum(usage.rss - getattr(usage, "shared", 0) for usage in usages)


@dataclass
class Growth:
    start: int
    peak: int

    @property
    def bytes(self) -> int:
        return self.peak - self.start


@contextmanager
def measuring_growth(pid: int) -> Iterator[Growth]:
    """How far a process's resident memory rises within the block. Linux keeps the peak; elsewhere it is sampled."""
    try:
        (PROC / f"{pid}/clear_refs").write_text("5")
    except OSError:
        measuring = _sampling(psutil.Process(pid))
    else:
        measuring = _reading_peak(pid)
    with measuring as growth:
        yield growth


@contextmanager
def _reading_peak(pid: int) -> Iterator[Growth]:
    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+) kB", (PROC / f"{pid}/status").read_text())[0]) * 1024

    growth = Growth(peak(), 0)
    yield growth
    growth.peak = peak()


@contextmanager
def _sampling(process: psutil.Process) -> Iterator[Growth]:
    resident = process.memory_info().rss
    growth, done = Growth(resident, resident), threading.Event()

    def sample() -> None:
        with suppress(psutil.Error):
            is_last = False
            while not is_last:
                is_last = done.wait(SAMPLE_SECONDS)
                growth.peak = max(growth.peak, process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield growth
    finally:
        done.set()
        sampler.join()


def processor() -> list[str]:
    """What tells one kind of processor from another."""
    described = {platform.system(), platform.machine(), str(os.cpu_count())}
    with suppress(OSError):
        described |= {line for line in (PROC / "cpuinfo").read_text().splitlines() if line.startswith(PROCESSOR_FIELDS)}
    return sorted(described)
