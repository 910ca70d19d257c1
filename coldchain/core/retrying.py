"""Try again after a failure that may pass, where Prefect's engine is not there to do it."""

import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from coldchain.core.errors import TransientError

T = TypeVar("T")

JITTER = 0.3


def with_retries(attempt: Callable[[], T], delays: Sequence[float]) -> T:
    for delay in delays:
        try:
            return attempt()
        except TransientError:
            time.sleep(delay * random.uniform(1 - JITTER, 1 + JITTER))
    return attempt()
