"""What can be decided about a target before any heavy work."""

import importlib.util
from collections.abc import Sequence

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.core.records import Traced
from coldchain.targets.tfjs.options import IN_BROWSER, TFJSTarget
from coldchain.targets.web import chromium, npm

CPU_BY_DEFAULT_UP_TO = 20_000_000
"""Bytes of weights. The cpu backend is some 40 times slower than wasm."""
WASM_UP_TO = 2**31
"""wasm addresses 4 GiB. It holds every weight as float32, and a repacked copy of each that it multiplies by."""


def backends(target: TFJSTarget, traced: Traced) -> Sequence[str]:
    if target.backends:
        return list(dict.fromkeys(target.backends))
    return ["wasm", "cpu"] if traced.weight_bytes <= CPU_BY_DEFAULT_UP_TO else ["wasm"]


def check(target: TFJSTarget, traced: Traced) -> None:
    chosen = backends(target, traced)
    if "wasm" in chosen and traced.weight_bytes > WASM_UP_TO:
        raise UnsupportedError(
            f"TF.js's wasm backend cannot hold {traced.weight_bytes / 1e9:.1f} GB of weights: it keeps them twice, "
            "as float32, in 4 GB of memory, and returns wrong numbers when that runs out. Quantizing does not "
            "help, since weights are widened as they load. Set `backends: [cpu]` on this target."
        )
    for backend in (backend for backend in chosen if backend in IN_BROWSER):
        chromium.find(backend)
    if set(chosen) != {"webgpu"}:
        npm.program("node", "TF.js")
    if target.writer == "tensorflowjs":
        _check_official_writer(traced)


def _check_official_writer(traced: Traced) -> None:
    if not importlib.util.find_spec("tensorflowjs"):
        raise ColdchainError(
            "`writer: tensorflowjs` needs the official package. Run `pip install 'coldchain[tensorflowjs]'` "
            "(`pip install '.[tensorflowjs]'` in a clone), or leave `writer` out."
        )
    if len(traced.signatures) > 1:
        raise UnsupportedError("`writer: tensorflowjs` writes one entry point only. Leave `writer` out.")
