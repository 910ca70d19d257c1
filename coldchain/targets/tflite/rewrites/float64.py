"""LiteRT has almost no float64 kernels, so float64 is computed in float32. Inputs and outputs keep their type."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Model


def narrow(model: Model) -> None:
    for entry in model.entries.values():
        if any(value.dtype == "float64" for node in entry.all_nodes() for value in node.outputs):
            types = {name: value.dtype for name, value in entry.outputs.items()}
            for graph in list(entry.graphs()):
                _narrow(graph, is_entry=graph is entry)
            entry.outputs = {name: ops.cast(value, types[name]) for name, value in entry.outputs.items()}


def _narrow(graph: Graph, is_entry: bool) -> None:
    running, used = constants.split(graph)
    given = [*used, *(graph.inputs.values() if is_entry else ())]
    narrowed = {value: ops.cast(value, "float32") for value in given if value.dtype == "float64"}
    graph.outputs = {name: narrowed.get(value, value) for name, value in graph.outputs.items()}
    for node in running:
        node.inputs = [narrowed.get(value, value) for value in node.inputs]
        for value in node.outputs:
            if value.dtype == "float64" and value not in narrowed:
                value.dtype = "float32"
