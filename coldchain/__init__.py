"""Release JAX and TensorFlow models as checked TF.js, TFLite and SavedModel files."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coldchain.api import ColdchainError, Outcome, ReleaseError, release, run

__all__ = ["ColdchainError", "Outcome", "ReleaseError", "release", "run"]


def __getattr__(name: str) -> Any:
    """The API imports Prefect, which workers and `--help` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'coldchain' has no attribute {name!r}")
    return getattr(importlib.import_module("coldchain.api"), name)
