"""The versions of everything that decides what a stage produces."""

import hashlib
import os
import platform
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path

from coldchain.core.records import digest_of

LIBRARIES = (
    *("coldchain", "jax", "jaxlib", "flax", "numpy", "ml_dtypes", "orbax-checkpoint", "keras"),
    *("tensorflow", "tensorflowjs", "tf-keras", "keras-hub", "ai-edge-litert"),
    *("protobuf", "flatbuffers", "h5py", "msgpack", "safetensors", "tensorstore", "pillow"),
)
PACKAGES = ("coldchain", "coldchain.flows", "coldchain.tasks")  # in a checkout, these lie side by side
CODE_SUFFIXES = (".py", ".js", ".cjs", ".mjs", ".json", ".html")


@cache
def libraries() -> dict[str, str]:
    installed = {name: found.version for name in LIBRARIES for found in distributions(name=name)}
    return {"python": platform.python_version(), **installed}


@cache
def fingerprint() -> str:
    """Changes with any library version and with any edit to our own files, released or not."""
    code = {
        f"{package}{folder.removeprefix(root)}/{name}": hashlib.sha256(Path(folder, name).read_bytes()).hexdigest()
        for package in PACKAGES
        for root in import_module(package).__path__
        for folder, _, names in sorted(os.walk(root))
        for name in sorted(names)
        if name.endswith(CODE_SUFFIXES)
    }
    return digest_of(code, libraries())
