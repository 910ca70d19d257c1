"""Our graph as a GraphDef."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coldchain.graph.ir import Graph, Node, Value
from coldchain.tensorflow import attributes, private


@dataclass(frozen=True)
class Exported:
    """A GraphDef, and the tensors and nodes in it that are a graph's inputs, outputs and effects."""

    graph_def: Any
    inputs: dict[str, str]
    outputs: dict[str, str]
    effects: list[str]
    labels: Mapping[str, str] | None = None  # our name for each of its nodes; None to keep TensorFlow's


def export(graph: Graph) -> Exported:
    return GraphDefWriter().add(graph)


class GraphDefWriter:
    """Collects graphs in one GraphDef. A node that they have in common is written once."""

    def __init__(self) -> None:
        self.graph_def = private.graph_pb2.GraphDef(versions={"producer": private.versions.GRAPH_DEF_VERSION})
        self._names: dict[Node, str] = {}
        self._labels: dict[str, str] = {}
        self._functions: dict[Graph, str] = {}

    def add(self, graph: Graph) -> Exported:
        # Each output gets a node of its own, which keeps its name through TensorFlow's passes.
        ends = {
            name: Node("Identity", [value], [(value.dtype, value.inferred_shape)])
            for name, value in graph.outputs.items()
        }
        for node in (*graph.nodes(), *ends.values()):
            if node not in self._names:
                # Grappler makes a control input by putting ^ before an input, which must then have no index.
                operands = [self.tensor(value).removesuffix(":0") for value in node.inputs]
                self._write(node, self.graph_def.node.add(), operands, self._names)
        return Exported(
            self.graph_def,
            {name: self.tensor(value) for name, value in graph.inputs.items()},
            {name: self.tensor(node.output) for name, node in ends.items()},
            [self._names[node] for node in graph.effects],
            self._labels,
        )

    def tensor(self, value: Value) -> str:
        return f"{self._names[value.node]}:{value.index}"

    def _write(self, node: Node, node_def: Any, operands: list[str], names: dict[Node, str]) -> None:
        readable = re.sub(r"[^A-Za-z0-9]+", "_", node.name)[-60:].strip("_") or node.op.strip("_")
        node_def.name = names[node] = f"{readable}_{len(self._labels)}"
        self._labels[node_def.name] = node.name
        node_def.op = node.op
        node_def.input.extend([*operands, *(f"^{names[earlier]}" for earlier in node.after)])
        values = node.attrs | attributes.implied(node)
        for name, kind, default in attributes.declared(node.op):
            if name in values:
                node_def.attr[name].CopyFrom(attributes.encode(values[name], kind, self._function))
            elif default is not None:
                node_def.attr[name].CopyFrom(default)

    def _function(self, graph: Graph) -> str:
        if graph in self._functions:
            return self._functions[graph]
        function = private.function_pb2.FunctionDef()
        signature = function.signature
        spelling: dict[Value, str] = {}
        names: dict[Node, str] = {}
        for index, value in enumerate(graph.inputs.values()):
            spelling[value] = names[value.node] = f"argument_{index}"
            signature.input_arg.add(name=spelling[value], type=private.as_dtype(value.dtype).as_datatype_enum)
        for node in graph.nodes():
            if node not in names:
                node_def = function.node_def.add()
                self._write(node, node_def, [spelling[value] for value in node.inputs], names)
                spelling.update(zip(node.outputs, attributes.result_names(node_def), strict=True))
                signature.is_stateful |= attributes.definition(node.op).is_stateful
        for index, value in enumerate(graph.outputs.values()):
            signature.output_arg.add(name=f"result_{index}", type=private.as_dtype(value.dtype).as_datatype_enum)
            function.ret[f"result_{index}"] = spelling[value]
        for node in graph.effects:
            signature.control_output.append(names[node])
            function.control_ret[names[node]] = names[node]
        # TensorFlow keeps functions by name for as long as the process lives, so equal names must mean equal bodies.
        name = f"function_{hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:16]}"
        if name not in self._functions.values():
            signature.name = name
            self.graph_def.library.function.append(function)
        self._functions[graph] = name
        return name
