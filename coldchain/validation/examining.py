"""The questions that are put to a target's files, inside a worker, without running them."""

from pathlib import Path

from coldchain.core.records import Example, StoredModel, Verdict
from coldchain.graph import storage
from coldchain.store.arrays import read_arrays
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS


def examine(folder: Path, target: Target) -> tuple[list[Verdict], str]:
    """The format's own gates and, for files that pass them, the oldest runtime that loads them."""
    format = FORMATS[target.format]
    verdicts = format.examine(folder, target)
    return verdicts, format.oldest_runtime(folder) if all(verdict.passed for verdict in verdicts) else ""


def largest_tensors(folder: Path, target: Target, model: StoredModel, example: Example) -> list[tuple[str, int]]:
    return FORMATS[target.format].largest_tensors(folder, storage.load(model), read_arrays(example.inputs))
