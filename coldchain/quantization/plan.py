"""What one write of a model is asked for, and what it could be asked for."""

from pathlib import Path

from coldchain.core.records import Record

PLAIN, BALANCED, COMPENSATED = EFFORTS = range(3)
"""How much rounding makes of the examples: nothing; a factor for each input; rotation and compensation too."""
BY_CHANNEL, BARE = 1, 2
"""Of thrift."""
TOO_FEW = "too few examples"
"""A layer's `rounding`, where compensating was asked for and would not have helped."""


class Plan(Record):
    """How to quantize."""

    mode: str = "none"  # never "auto"
    bits: dict[str, int] = {}  # by layer, in place of the mode's. A layer gets the next width that it can have.
    relaxed: dict[str, int] = {}  # by layer. 1: no calibrated range for its input; 2: at 8 bits, its input stays float
    integer_only: bool = False  # every activation too, whatever its range does to it
    clips: bool = False  # and those ranges leave out rare peaks
    effort: int = PLAIN  # any more needs the statistics that calibration leaves for at least that effort
    thrift: int = 0  # 1: no blocks where a scale for each channel will do; 2: no transforms either
    # Holds one model's statistics, and the weights that have been rounded, from one write to the next.
    workspace: Path | None = None
    share: tuple[int, int] = (0, 1)  # of the layers that a survey takes: which, of how many


class Width(Record):
    """One way to store a layer."""

    bits: int
    size: int  # bytes in the file
    error: float  # relative: of its results on the examples, or at the plain effort of its weights
