"""Every value in one of TF.js's four types."""

import numpy as np

from coldchain.errors import UnsupportedError
from coldchain.graph import constants, ops, rewriting
from coldchain.graph.families import like
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.rewriting import sparing_constants
from coldchain.targets.tfjs import dtypes
from coldchain.targets.tfjs.rewrites.guards import guard, raw


def beyond_int32(model: Model) -> dict[str, str]:
    """Where uint32 would be read as int32, which turns half its values negative. An input may be cast to int32."""
    found = {
        f"uint32 as output {name!r}: return int32 or float32": ""
        for graph in model.entries.values()
        for name, value in graph.outputs.items()
        if value.dtype == "uint32"
    }
    for node in (node for root in model.roots() for graph in root.graphs() for node in constants.split(graph)[0]):
        if any(value.dtype == "uint32" for value in node.inputs) and [out.dtype for out in node.outputs] != ["int32"]:
            found.setdefault(f"{node.op} on uint32", node.name)
    return found


def narrow(model: Model) -> None:
    rewriting.apply(model, sparing_constants([wrap_short_integers]))
    graphs = [graph for root in model.roots() for graph in root.graphs()]
    for graph in graphs:
        running, used = constants.split(graph)
        narrowed = {value: _narrow_constant(value) for value in used}
        graph.outputs = {name: narrowed.get(value, value) for name, value in graph.outputs.items()}
        for node in running:
            node.inputs = [narrowed.get(value, value) for value in node.inputs]
            for value in node.outputs:
                value.dtype = dtypes.narrow(value.dtype)


@guard("Cast", "AddV2", "Add", "Sub", "Mul", "Neg", "Square", "Sum", "Prod", "Cumsum")
def wrap_short_integers(node: Node) -> Value | None:
    """uint8(x) = x mod 256, and int8(x) = (x + 128) mod 256 - 128"""
    if node.output.dtype not in dtypes.SHORT_INTEGERS:
        return None
    limits = np.iinfo(node.output.dtype)
    wide = ops.cast(raw(like(node, *node.inputs).output), "int32")
    wrapped = ops.add(ops.elementwise("FloorMod", ops.sub(wide, limits.min), 2**limits.bits), limits.min)
    return raw(ops.cast(wrapped, node.output.dtype))


def _narrow_constant(value: Value) -> Value:
    if value.dtype in ("int64", "uint64") and not dtypes.fits(constants.evaluate(value)):
        raise UnsupportedError(
            f"TF.js has no integers beyond 32 bits, and the constant {constants.label(value)} holds some. "
            "Use smaller numbers there, or release this model in another format."
        )
    return ops.cast(value, dtypes.narrow(value.dtype))
