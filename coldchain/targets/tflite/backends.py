"""Where a target is validated, and what can be refused before any heavy work."""

from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Traced
from coldchain.targets.tflite import CPU, packages, wheels
from coldchain.targets.tflite.options import TFLiteTarget
from coldchain.targets.web import chromium, npm

OLD = "tflite 2."
BROWSER_TYPES = ("float32", "int32", "uint8")
GPU_RANK = 4


def runtimes(target: TFLiteTarget) -> list[str]:
    """LiteRT's interpreter always comes first: it is what the others fall back on, and the quickest to search in."""
    old = [f"{OLD}{target.profile.oldest}"] if wheels.old_runtime(target.profile.oldest) else []
    return [CPU, *dict.fromkeys(backend for backend in target.backends if backend != "cpu"), *old]


def check(target: TFLiteTarget, traced: Traced) -> None:
    ends = [end for each in traced.signatures.values() for end in (*each.inputs.items(), *each.outputs.items())]
    for backend in target.in_browser:
        chromium.find(backend)
        if packages.missing():
            npm.program("npm", "LiteRT.js")
        if odd := [f"`{name}` is {spec.dtype}" for name, spec in ends if spec.dtype not in BROWSER_TYPES]:
            raise UnsupportedError(
                f"The {backend} backend is validated in LiteRT.js, whose inputs and outputs are float32, int32 or "
                f"uint8, but {', '.join(dict.fromkeys(odd))}. Declare that in `inputs`, or cast it in the model."
            )
    if "gpu" in target.backends and (high := [f"`{name}`" for name, spec in ends if len(spec.shape or ()) > GPU_RANK]):
        raise UnsupportedError(
            f"The GPU delegate has no tensors of more than {GPU_RANK} axes, such as {', '.join(dict.fromkeys(high))}. "
            "Merge two axes of each, and reshape within the model. Or take `gpu` out of `backends`."
        )
    if "micro" in target.backends and len(traced.signatures) > 1:
        raise UnsupportedError(
            f"TFLite Micro runs one entry point, and the model has {', '.join(traced.signatures)}. "
            "Release the one that it needs from a config of its own."
        )
