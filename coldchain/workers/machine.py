"""What tells this machine from the others that share a store."""

import platform
from functools import cache

from coldchain.core.records import digest_of
from coldchain.store.home import home
from coldchain.workers import system


@cache
def kind() -> str:
    """Runtimes choose their kernels by the processor and the number of cores, so rounding and memory follow them."""
    return digest_of(system.processor())


def identity() -> str:
    """Two machines of one kind may still differ in speed."""
    return digest_of(kind(), platform.node(), str(home()))
