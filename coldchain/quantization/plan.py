"""What one write of a model is asked for, and what it could be asked for."""

from pathlib import Path

from coldchain.core.records import Choices, Record

PLAIN, BALANCED, COMPENSATED = EFFORTS = range(3)
"""How much rounding makes of the examples: nothing; a factor for each input; rotation and compensation too."""
BY_CHANNEL, BARE = 1, 2
"""Of thrift."""
TOO_FEW = "too few examples"
"""A layer's `rounding`, where compensating was asked for and would not have helped."""


class Plan(Choices):
    """How to quantize. Any effort needs the statistics that calibration leaves for at least that effort."""

    mode: str = "none"  # never "auto"
    # Holds one model's statistics, and the weights that have been rounded, from one write to the next.
    workspace: Path | None = None
    share: tuple[int, int] = (0, 1)  # of the layers that a survey takes: which, of how many


class Width(Record):
    """One way to store a layer."""

    bits: int
    size: int  # bytes in the file
    error: float  # relative: of its results on the examples, or at the plain effort of its weights
