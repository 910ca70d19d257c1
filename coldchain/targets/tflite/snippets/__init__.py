"""Code that loads and calls a published model. The flow's process writes it, so nothing heavy is imported."""

import re

from coldchain.core.records import Signature
from coldchain.targets.snippets import Snippet, Usage, render

ACCELERATORS = {"browser": "wasm", "gpu": "webgpu"}
SHARING = "Python, with one copy of the weights"


def snippets(usage: Usage) -> list[Snippet]:
    def filled(language: str, **values: object) -> str:
        return render(f"tflite/snippets/{language}.jinja", usage, **values)

    def stored(dtype: str) -> str:
        return "int8" if usage.integer_io and dtype == "float32" else dtype

    found = [Snippet("Python", filled("python"))]
    if usage.order[1:] and not usage.integer_io and all(map(_suits_buffers, usage.signatures.values())):
        found.append(Snippet(SHARING, filled("shared_weights")))
    if accelerator := next((ACCELERATORS[name] for name in ACCELERATORS if name in usage.runtimes), None):
        found.append(Snippet("LiteRT.js", filled("javascript", accelerator=accelerator, held=stored)))
    found.append(Snippet("Kotlin", filled("kotlin", stored=stored), is_tested=False))
    if all(each.dtype != "string" for each in usage.inputs(usage.main)):  # Swift's API has no strings
        found.append(Snippet("Swift", filled("swift", stored=stored, item_size=_item_size), is_tested=False))
    return found


def _suits_buffers(signature: Signature) -> bool:
    """CompiledModel writes into buffers that the caller has made."""
    inputs, outputs = signature.inputs.values(), signature.outputs.values()
    are_fixed = all(end.dtype == "float32" and end.shape and str not in map(type, end.shape) for end in outputs)
    return are_fixed and all(end.dtype in ("float32", "int32") for end in inputs)


def _item_size(dtype: str) -> int:
    return int(re.sub(r"\D", "", dtype) or 8) // 8
