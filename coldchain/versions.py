"""The versions of everything that decides what a stage produces."""

import hashlib
import platform
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from coldchain.records import digest_of

LIBRARIES = (
    *("coldchain", "jax", "jaxlib", "flax", "numpy", "ml_dtypes", "orbax-checkpoint", "keras"),
    *("tensorflow", "tensorflowjs", "ai-edge-litert"),
)


@cache
def libraries() -> dict[str, str]:
    installed = {name: found.version for name in LIBRARIES for found in distributions(name=name)}
    return {"python": platform.python_version(), **installed}


@cache
def fingerprint() -> str:
    """Changes with any library version and with any edit to our own files, released or not."""
    code = hashlib.sha256()
    for file in sorted(Path(__file__).parent.rglob("*.*")):
        if file.suffix in (".py", ".js", ".cjs", ".mjs", ".json"):
            code.update(file.read_bytes())
    return digest_of(code.hexdigest(), libraries())
