"""Release JAX and TensorFlow models as checked TF.js, TFLite and SavedModel files."""

import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coldchain.api import ColdchainError, Outcome, ReleaseError, release, run

__all__ = ["ColdchainError", "Outcome", "ReleaseError", "release", "run"]

# Prefect imports flows from the working folder first. In a clone that finds this folder, which lacks flows/ and
# tasks/, so the modules come from the installed package, as they do in workers and for the command line.
_folders = [*map(Path, __path__), *(Path(entry, "coldchain").absolute() for entry in sys.path)]
__path__[:] = [str(folder) for folder in _folders if os.access(folder / "flows/__init__.py", os.R_OK)][:1] or __path__


def __getattr__(name: str) -> Any:
    """The API imports Prefect, which workers and `--help` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'coldchain' has no attribute {name!r}")
    return getattr(importlib.import_module("coldchain.api"), name)
