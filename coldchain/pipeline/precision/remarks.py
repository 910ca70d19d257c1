"""Why a model is larger, slower or more simply rounded than its mode suggests."""

from collections.abc import Iterator

from coldchain.core.records import Artifact
from coldchain.core.units import size_text
from coldchain.quantization.plan import TOO_FEW

FAR_ABOVE = 1.25  # times the nominal size
NOTICEABLE = 50_000  # bytes


def remarks(artifact: Artifact, bits: int) -> Iterator[str]:
    layers, choices = artifact.layers, artifact.choices
    if not layers or not choices:
        return
    nominal = sum(layer.size for layer in layers) * bits // 32
    added = {
        each.name: each.size * (choices.bits[each.name] - bits) // 32 for each in layers if each.name in choices.bits
    }
    if artifact.size > FAR_ABOVE * nominal + NOTICEABLE or len(added) == len(layers):
        rest = artifact.size - nominal - sum(added.values())
        most = ", ".join(sorted(added, key=lambda name: -added[name])[:3])
        raised = f"{len(added)} of {len(layers)} layers needed {size_text(sum(added.values()))} more, most for {most}. "
        yield (
            f"It takes {size_text(artifact.size)}, where {bits} bits for every weight would take {size_text(nominal)}. "
            f"{raised if added else ''}The graph, scales and wider tensors take {size_text(max(rest, 0))}."
        )
    if choices.relaxed:
        yield f"{len(choices.relaxed)} of {len(layers)} layers have finer activations, which costs time but no bytes."
    if simple := sum(layer.rounding == TOO_FEW for layer in layers):
        yield f"{simple} of {len(layers)} layers are rounded to nearest, as the examples are too few to do better."
