"""What one write of a model is asked for."""

from pathlib import Path

from coldchain.core.records import Record


class Plan(Record):
    """How to quantize."""

    mode: str = "none"  # never "auto"
    keep: tuple[str, ...] = ()  # layers to leave at higher precision
    # Holds one model's statistics, and the weights that have been rounded, from one write to the next.
    workspace: Path | None = None
    calibrated: bool = False  # use the statistics that `Format.calibrate` left in the workspace
