"""For the formats whose runtimes lack a type."""

from collections.abc import Mapping

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph


def retype(graph: Graph, held_in: Mapping[str, str], keeps_inputs: bool = False) -> None:
    """Compute in other types, in place. Constants are cast, and so are inputs that keep their type."""
    running, used = constants.split(graph)
    given = [*used, *(graph.inputs.values() if keeps_inputs else ())]
    casts = {value: ops.cast(value, held_in[value.dtype]) for value in given if value.dtype in held_in}
    graph.outputs = {name: casts.get(value, value) for name, value in graph.outputs.items()}
    for node in running:
        node.inputs = [casts.get(value, value) for value in node.inputs]
        for value in node.outputs:
            if value not in casts:
                value.dtype = held_in.get(value.dtype, value.dtype)
