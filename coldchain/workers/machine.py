"""What tells this machine from the others that share a store."""

import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

from coldchain.core.records import digest_of
from coldchain.store.home import home

PROCESSOR_FIELDS = ("model name", "flags", "CPU part", "Features")


@cache
def kind() -> str:
    """Runtimes choose their kernels by the processor and the number of cores, so rounding and memory follow them."""
    described: set[str] = set()
    with suppress(OSError):
        described = {
            line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(PROCESSOR_FIELDS)
        }
    return digest_of(platform.system(), platform.machine(), os.cpu_count(), sorted(described))


def identity() -> str:
    """Two machines of one kind may still differ in speed."""
    return digest_of(kind(), platform.node(), str(home()))
