"""What a release requires of its inputs. A check is an `Assert` among an entry point's effects.

Only TensorFlow has that op. The other formats take the checks out, and put in an op that fails unless they hold.
"""

from collections.abc import Iterable
from functools import reduce

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Model, Node, Value

# No answer depends on these, or on the order of anything but changes of state, which the formats refuse by name.
CHANGES = ("Assign", "ResourceScatter", "LookupTableInsert", "LookupTableRemove")


def require(condition: Value, message: str) -> Node:
    return Node("Assert", [condition, ops.const(message.encode(), "string")], [], name="check")


def restated(check: Node, condition: Value) -> Node:
    """The same check of another value."""
    return Node("Assert", [condition, *check.inputs[1:]], [], name=check.name)


def all_of(conditions: Iterable[Value]) -> Value:
    return reduce(lambda a, b: ops.emit("LogicalAnd", [a, b], "bool", ()), dict.fromkeys(conditions))


def drop_settled(model: Model) -> None:
    """Such as those of shapes that turned out to be fixed."""
    for graph in model.entries.values():
        graph.effects = [node for node in graph.effects if node.op != "Assert" or not constants.scalar(node.inputs[0])]


def untangle(model: Model) -> None:
    """Drop all control dependencies, and all effects but checks and changes of state."""
    for graph in _graphs(model):
        nodes = graph.nodes()
        graph.effects = [node for node in nodes if node.op == "Assert" or _changes_state(node)]
        for node in nodes:
            node.after = []


def take(model: Model) -> dict[Graph, Value]:
    """Remove the checks. Returns what has to hold, for each entry point or function that had any."""
    conditions = {}
    for graph in _graphs(model):
        if required := [node.inputs[0] for node in graph.effects if node.op == "Assert"]:
            conditions[graph] = all_of(required)
            graph.effects = [node for node in graph.effects if node.op != "Assert"]
    return conditions


def _graphs(model: Model) -> list[Graph]:
    return [graph for entry in model.entries.values() for graph in entry.graphs()]


def _changes_state(node: Node) -> bool:
    inner = (each for function in node.functions for each in function.nodes())
    return node.op.startswith(CHANGES) or any(map(_changes_state, inner))
