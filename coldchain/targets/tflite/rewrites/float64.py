"""LiteRT has almost no float64 kernels, so float64 is computed in float32. Inputs and outputs keep their type."""

from coldchain.graph import ops
from coldchain.graph.ir import Model
from coldchain.graph.rewrites.retyping import retype


def narrow(model: Model) -> None:
    for entry in model.entries.values():
        if any(value.dtype == "float64" for node in entry.all_nodes() for value in node.outputs):
            types = {name: value.dtype for name, value in entry.outputs.items()}
            for graph in list(entry.graphs()):
                retype(graph, {"float64": "float32"}, keeps_inputs=graph is entry)
            entry.outputs = {name: ops.cast(value, types[name]) for name, value in entry.outputs.items()}
