"""Part a converted model after some of its layers, name scopes or ops, and find those that handle its text."""

import re
from collections.abc import Sequence

from coldchain.core.errors import ConfigError
from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model, Node, Value, in_order
from coldchain.graph.table import LEAVES

MOST_LISTED = 20


def front(model: Model, scopes: Sequence[str]) -> Model:
    """Changes the model to give what the rest of it would take."""
    for graph in model.entries.values():
        taken = _taken(graph, _handed_on(graph, scopes))
        graph.outputs, graph.effects = taken, []
    return _without_unused_tables(model)


def back(model: Model, scopes: Sequence[str]) -> Model:
    """Changes the model to start after the scopes."""
    everywhere = [node for graph in model.entries.values() for node in _fed(graph)]
    if missing := [scope for scope in scopes if not any(_is_in(node, scope) for node in everywhere)]:
        known = dict.fromkeys(part for node in everywhere for part in node.name.split("/")[:-1] or [node.name] if part)
        raise ConfigError(
            f"`source.after` names {missing[0]}, which the model does not have. "
            f"It starts with {', '.join(list(known)[:MOST_LISTED])}."
        )
    for graph in model.entries.values():
        taken = _taken(graph, _handed_on(graph, scopes))
        fresh = {value: ops.placeholder(value.dtype, value.inferred_shape, name) for name, value in taken.items()}
        for node in graph.nodes():
            node.inputs = [fresh.get(value, value) for value in node.inputs]
        graph.inputs = {name: fresh[value] for name, value in taken.items()}
        graph.outputs = {name: fresh.get(value, value) for name, value in graph.outputs.items()}
        graph.effects = [check for check in graph.effects if _placeholders([check]) <= {*graph.inputs.values()}]
    return _without_unused_tables(model)


def text_scopes(model: Model) -> list[str]:
    """For each op that reads strings, the widest scope around it that holds no weights and no output."""
    found: dict[str, None] = {}
    for graph in model.entries.values():
        nodes = _fed(graph)
        rest = [value.node for value in graph.outputs.values()] + [node for node in nodes if _has_weights(node)]
        for node in (node for node in nodes if node.name and any(x.dtype == "string" for x in node.inputs)):
            parts = node.name.split("/")
            paths = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
            if node.op != "Assert" and (path := next((p for p in paths if not any(_is_in(n, p) for n in rest)), None)):
                found[path] = None
    return list(found)


def _has_weights(node: Node) -> bool:
    return any(x.op in ("Variable", "ImmutableConst") and "float" in x.dtype for x in node.inputs)


def _is_in(node: Node, scope: str) -> bool:
    return f"/{scope.strip('/')}/" in f"/{node.name}/"


def _fed(graph: Graph) -> list[Node]:
    """The nodes that depend on an input."""
    fed = {value.node: None for value in graph.inputs.values()}
    for node in graph.nodes():
        if node.op not in LEAVES and any(x.node in fed for x in node.inputs):
            fed[node] = None
    return [node for node in fed if node.op != "Placeholder"]


def _handed_on(graph: Graph, scopes: Sequence[str]) -> dict[Value, str]:
    """The scope of each value within one. A node without a name is ours, and belongs with its operand."""
    inside: dict[Value, str] = {}
    for node in _fed(graph):
        inherited = None if node.name else inside.get(node.inputs[0])
        if scope := next((scope for scope in scopes if _is_in(node, scope)), inherited):
            inside |= dict.fromkeys(node.outputs, scope)
    return inside


def _taken(graph: Graph, inside: dict[Value, str]) -> dict[str, Value]:
    """What the outputs need of the scopes and of the inputs, by name."""
    needed = set(graph.outputs.values())
    for node in reversed(graph.nodes()):
        if any(value in needed and value not in inside for value in node.outputs):
            needed.update(node.inputs)
    taken = {name: value for name, value in graph.inputs.items() if value in needed}
    for scope in dict.fromkeys(inside.values()):
        values = [value for value in inside if value in needed and inside[value] == scope]
        for number, value in enumerate(values):
            name = re.sub(r"\W", "_", scope.strip("/").rpartition("/")[2]) + (f"_{number}" if values[1:] else "")
            while name in taken:
                name += "_"
            taken[name] = value
    return taken


def _placeholders(ends: Sequence[Node]) -> set[Value]:
    return {node.output for node in in_order(ends) if node.op == "Placeholder"}


def _without_unused_tables(model: Model) -> Model:
    if not model.initializer:
        return model
    used = {node.name for graph in model.entries.values() for node in graph.all_nodes() if node.op == "HashTableV2"}
    fills = [fill for fill in model.initializer.effects if fill.inputs[0].node.name in used]
    files = {name: path for name, path in model.initializer.inputs.items() if path in _placeholders(fills)}
    assets = {name: model.assets[name] for name in files}
    return Model(model.entries, Graph(files, {}, fills) if fills else None, assets)
