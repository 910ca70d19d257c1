"""Import no more of TensorFlow than the work needs."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# TensorFlow imports these when it finds them, which takes a third of its start-up time and memory.
OPTIONAL = ("jax", "keras", "pandas", "scipy", "h5py", "dill", "googleapiclient")


def import_tensorflow() -> None:
    with without_friends():
        package = importlib.import_module("tensorflow")
        if vars(package).pop("__getattr__", None) is _after_importing_all:
            importlib.reload(package)


def put_off_public_api() -> None:
    """Let TensorFlow's modules be imported one by one. Its `__init__` imports all, which more than doubles the time.

    That still runs as soon as anyone asks for `tf.something`.
    """
    if "tensorflow" in sys.modules or not (spec := importlib.util.find_spec("tensorflow")):
        return
    sys.modules["tensorflow"] = package = importlib.util.module_from_spec(spec)
    vars(package)["__getattr__"] = _after_importing_all
    os.environ["TF2_BEHAVIOR"] = "1"
    importlib.import_module("tensorflow.python.pywrap_tensorflow")  # loads the libraries that the others link to
    importlib.import_module("tensorflow.python.tf2").enable()


def _after_importing_all(name: str) -> object:
    import_tensorflow()
    return getattr(sys.modules["tensorflow"], name)


@contextmanager
def without_friends() -> Iterator[None]:
    hidden = [name for name in OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
