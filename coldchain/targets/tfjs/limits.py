"""The gate for what WebGL on a real device lacks, and WebGL in software does not show."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from coldchain.core.records import Example, Verdict
from coldchain.store.arrays import read_arrays
from coldchain.targets.tfjs import runtime

MOST_EXAMPLES = 8
PHONE_TEXTURE = 4096  # pixels a side that every phone has
LARGEST_HALF = 65504


def check(folder: Path, examples: Sequence[Example]) -> Verdict:
    """Every tensor is read on wasm, whose integers are exact."""
    found: dict[str, tuple[float, str]] = {}
    examples = [example for example in examples if example.origin != "probe"]
    with closing(runtime.start("wasm")) as session:
        session.load(folder)
        for example in examples[:: -(-len(examples) // MOST_EXAMPLES)]:
            for kind, extreme in session.extremes(example.entry, read_arrays(example.inputs)).items():
                found[kind] = max(extreme, found.get(kind, extreme))
    (inexact, at_inexact), (size, at_size), (reach, at_reach) = (found[kind] for kind in ("inexact", "size", "float"))
    if inexact:
        detail = (
            f"`{at_inexact}` computes the integer {inexact:,.0f}, and WebGL holds integers as float32, which is exact "
            "up to 16,777,216. Keep it smaller, or use `webgpu` or `wasm` in place of `webgl`."
        )
        return Verdict(gate="webgl", passed=False, detail=detail)
    side = math.ceil(math.sqrt(size))
    texture = f"`{at_size}` needs a texture of up to {side:,} pixels a side, and some phones have {PHONE_TEXTURE:,}."
    half = f"`{at_reach}` reaches {reach:.3g}, which overflows on the few devices whose textures are float16."
    notes = [
        "Integers are exact.",
        texture if side > PHONE_TEXTURE else f"Every tensor fits a texture of {PHONE_TEXTURE:,} pixels a side.",
        half if reach > LARGEST_HALF else "Every float fits float16.",
    ]
    return Verdict(gate="webgl", passed=True, detail=" ".join(notes))
