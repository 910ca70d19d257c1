"""Every value in one of TF.js's four types."""

import numpy as np

from coldchain.graph import constants, ops, rewriting
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewrites.retyping import retype
from coldchain.graph.rewriting import sparing_constants
from coldchain.targets.tfjs import dtypes
from coldchain.targets.tfjs.rewrites import int64
from coldchain.targets.tfjs.rewrites.guards import guard, raw

UNSIGNED = ("uint32", "uint64")


def beyond_int32(model: Model) -> dict[str, str]:
    """Where a wider integer would be read as an int32. An unsigned one may be cast to int32."""
    found = int64.confine(model) | {
        f"{value.dtype} as output {name!r}: return int32 or float32": ""
        for graph in model.entries.values()
        for name, value in graph.outputs.items()
        if value.dtype in UNSIGNED
    }
    for node in (node for graph in model.graphs() for node in constants.split(graph)[0]):
        for dtype in {value.dtype for value in node.inputs}.intersection(UNSIGNED):
            if [out.dtype for out in node.outputs] != ["int32"]:
                found.setdefault(f"{node.op} on {dtype}", node.name)
    return found


def narrow(model: Model) -> None:
    rewriting.apply(model, sparing_constants([wrap_short_integers]))
    for graph in model.graphs():
        retype(graph, dtypes.HELD_IN)


@guard("Cast", "AddV2", "Add", "Sub", "Mul", "Neg", "Square", "Sum", "Prod", "Cumsum")
def wrap_short_integers(node: Node) -> Value | None:
    """uint8(x) = x mod 256, and int8(x) = (x + 128) mod 256 - 128"""
    if node.output.dtype not in dtypes.SHORT_INTEGERS:
        return None
    limits = np.iinfo(node.output.dtype)
    wide = ops.cast(raw(rebuilt(node, node.inputs).output), "int32")
    wrapped = ops.add(ops.elementwise("FloorMod", ops.sub(wide, limits.min), 2**limits.bits), limits.min)
    return raw(ops.cast(wrapped, node.output.dtype))
