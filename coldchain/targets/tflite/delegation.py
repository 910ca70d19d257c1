"""What the GPU delegate refuses, from its log, and where in the model those ops come from."""

import re
from pathlib import Path
from typing import Any

from coldchain.core.units import listed
from coldchain.targets.tflite import reading

REFUSED = re.compile(r"not supported by GPU delegate:\n(.*?)\n(?:\d+|No) operations will run", re.DOTALL)
TENSOR = re.compile(r'Tensor "(.*)" has bad input dims size: \d+\.|(?<=must be less than 5\.) (.*)')
MAX_RANK = 4
SHOWN = 8
PLACES_SHOWN = 3


def refusals(log: str) -> dict[str, str]:
    """The first reason for each op."""
    found: dict[str, str] = {}
    for op, reason in re.findall(r"^([A-Z_0-9]+): (.*)", "\n".join(REFUSED.findall(log)), re.MULTILINE):
        found.setdefault(op, f"It has a tensor of rank over {MAX_RANK}." if TENSOR.search(reason) else reason.strip())
    return found


def complaints(log: str) -> str:
    return " ".join(
        dict.fromkeys(re.findall(r"^(?:ERROR:|WARNING:(?= Attempting)|[EF]\d{4} .*?\]) (.*)", log, re.MULTILINE))
    )[:600]


def explained(refused: dict[str, str], path: Path) -> str:
    file = reading.read(path)
    lines = ["The GPU delegate leaves these ops to the CPU:"]
    for op, reason in list(refused.items())[:SHOWN]:
        lines.append(f"  {op} from {listed(_places(file, op), PLACES_SHOWN)}: {reason}")
    subgraphs = [file.model.subgraphs[entry.subgraphIndex] for entry in file.model.signatureDefs or ()]
    ends = [graph.tensors[at] for graph in subgraphs for at in (*graph.inputs, *graph.outputs)]
    if high := [f"`{reading.text(end.name)}`" for end in ends if len(reading.shape(end)) > MAX_RANK]:
        lines.append(f"Give {', '.join(high)} at most {MAX_RANK} axes, which is all that the GPU has.")
    return "\n".join([*lines, "Rewrite those steps or move them out of the model, or take `gpu` out of `backends`."])


def _places(file: reading.File, op: str) -> list[str]:
    """The log names only the kind of op. Those with a rank or type that the GPU lacks are the likeliest."""
    found = [tensors for name, tensors in file.operations() if name == op]
    likeliest = [tensors for tensors in found if any(map(_is_odd, tensors))] or found
    return list(dict.fromkeys(reading.origin(tensors[0]) for tensors in likeliest))


def _is_odd(tensor: Any) -> bool:
    return len(reading.shape(tensor)) > MAX_RANK or reading.dtype(tensor) in ("int64", "string")
