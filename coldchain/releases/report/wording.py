"""Times and errors as people read them."""

import math


def time_text(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def error_text(error: float | None) -> str:
    """A percentage where that is short, and otherwise a power of ten."""
    if error is None:
        return "not measured"
    if not math.isfinite(error):
        return "infinite"
    if error == 0:
        return "0"
    if 1e-3 <= error < 9.995:
        return f"{error * 100:.3g}%"
    mantissa, exponent = f"{error:.1e}".split("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}"
