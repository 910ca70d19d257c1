"""How much memory there is to use, and how much a process has used."""

import re
from pathlib import Path

import psutil

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def available(held: int = 0) -> int:
    """`held` is what the processes that will use the memory have taken of it already."""
    limits = [file.read_text().strip() for file in CONTAINER_LIMITS if file.exists()]
    return min([psutil.virtual_memory().available + held, *(int(limit) for limit in limits if limit.isdigit())])


def reset_peak(pid: int) -> int:
    """Returns the resident bytes that the peak starts again from."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak(pid)


def peak(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) * 1024
