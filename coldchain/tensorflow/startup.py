"""Import TensorFlow without its optional friends."""

import importlib
import sys

# TensorFlow imports these when it finds them, which takes a third of its start-up time and memory.
OPTIONAL = ("jax", "keras", "pandas", "scipy", "h5py", "dill", "googleapiclient")


def import_tensorflow() -> None:
    hidden = [name for name in OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    try:
        importlib.import_module("tensorflow")
    finally:
        for name in hidden:
            del sys.modules[name]
