"""Quantities as people read them."""

import math
from collections.abc import Iterable

from pydantic import ByteSize


def size_text(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")


def time_text(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def listed(items: Iterable[str], most: int = 12) -> str:
    texts = list(items)
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")


def error_text(error: float | None, absent: str = "not measured") -> str:
    """As one would write it for `max_error`. Percentages are kept for shares of rows."""
    if error is None:
        return absent
    return f"{error:.3g}" if math.isfinite(error) else "infinite"
