"""Our graph as the JSON form of a GraphDef, which is what TF.js reads."""

import base64
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from coldchain.graph import constants
from coldchain.graph.ir import Graph, Node, Shape, Value
from coldchain.targets.tfjs import catalog, dtypes

Json = dict[str, Any]

TYPE_ATTRIBUTES = ("T", "Tidx", "DstT", "element_dtype", "key_dtype", "value_dtype")
# TF.js looks nodes up in plain objects, where these names are always present.
INHERITED = {"constructor", "toString", "toLocaleString", "valueOf", "hasOwnProperty", "isPrototypeOf"}


def document(graph: Graph, initializer: Graph | None, weight_name: Callable[[Value], str]) -> Json:
    """One entry point's model.json, without its weights. `weight_name` gives each constant's name in the manifest."""
    writer = _Writer(weight_name)
    inputs = _edge_names(graph.inputs, taken=())
    outputs = _edge_names(graph.outputs, taken=inputs.values())
    nodes = [_placeholder(inputs[name], value) for name, value in graph.inputs.items()]
    tensors = {value: inputs[name] for name, value in graph.inputs.items()}
    nodes += writer.nodes(graph, tensors)
    # TF.js knows an output by its node, so each gets its own.
    nodes += [_identity(outputs[name], tensors[value]) for name, value in graph.outputs.items()]
    result = {
        "format": "graph-model",
        "signature": {"inputs": _signature(graph.inputs, inputs), "outputs": _signature(graph.outputs, outputs)},
        "modelTopology": {"node": nodes, "library": {"function": writer.functions}, "versions": {"producer": 1}},
        # With these keys, `predict` answers by name. A lone output stays a plain tensor.
        "userDefinedMetadata": {"structuredOutputKeys": _in_object_order(outputs)} if len(outputs) > 1 else {},
    }
    if initializer:
        result["modelInitializer"] = {"node": writer.nodes(initializer, {}), "versions": {"producer": 1}}
    return result


class _Writer:
    """The names of inner nodes and weights have a slash, and those of inputs and outputs have none."""

    def __init__(self, weight_name: Callable[[Value], str]) -> None:
        self.functions: list[Json] = []
        self._weight_name = weight_name
        self._numbers = itertools.count()
        self._tables: dict[object, str] = {}

    def nodes(self, graph: Graph, tensors: dict[Value, str]) -> list[Json]:
        """Adds the name of every value to `tensors`, which holds those of the inputs."""
        running, used = constants.split(graph)
        tensors |= {value: self._weight_name(value) for value in used}
        written = {tensors[value]: {"name": tensors[value], "op": "Const"} for value in used}
        for node in running:
            if node.op != "Placeholder":
                name = self._name(node)
                tensors |= {value: f"{name}:{value.index}" if value.index else name for value in node.outputs}
                written[name] = self._node(name, node, tensors)
        return list(written.values())

    def _name(self, node: Node) -> str:
        name = f"{node.op}/{next(self._numbers)}"
        # The initializer and the model find a table by its node's name.
        return (
            self._tables.setdefault(node.attrs.get("shared_name") or node, name) if node.op == "HashTableV2" else name
        )

    def _node(self, name: str, node: Node, tensors: dict[Value, str]) -> Json:
        written: Json = {"name": name, "op": node.op, "input": [tensors[value] for value in node.inputs]}
        attrs = {key: self._attribute(key, value) for key, value in catalog.attributes(node).items()}
        return written | {"attr": attrs} if attrs else written

    def _attribute(self, name: str, value: Any) -> Json:
        if name in TYPE_ATTRIBUTES:
            return {"type": _proto_type(dtypes.narrow(value))}
        if isinstance(value, Graph):
            return {"func": {"name": self._function(value)}}
        if isinstance(value, list | tuple):
            items = [self._attribute(name, item) for item in value]
            return {"list": {field: [item[field] for item in items] for first in items[:1] for field in first}}
        if isinstance(value, str):
            return {"s": base64.b64encode(value.encode("latin-1")).decode()}
        return (
            {"b": value} if isinstance(value, bool) else {"f": value} if isinstance(value, float) else {"i": int(value)}
        )

    def _function(self, graph: Graph) -> str:
        tensors = {value: f"argument/{at}" for at, value in enumerate(graph.inputs.values())}
        arguments = [{"name": name, "type": _proto_type(value.dtype)} for value, name in tensors.items()]
        nodes = self.nodes(graph, tensors)
        returned: dict[str, str] = {}
        for at, value in enumerate(graph.outputs.values()):
            tensor = tensors[value]
            # A node gives one result at most, and a loop frees what it was given, even a weight.
            if tensor in returned.values() or len(value.node.outputs) > 1 or constants.is_constant(value):
                nodes.append(_identity(f"result/{at}", tensor))
                tensor = f"result/{at}"
            returned[f"result_{at}"] = tensor
        results = [
            {"name": name, "type": _proto_type(value.dtype)}
            for name, value in zip(returned, graph.outputs.values(), strict=True)
        ]
        name = f"function_{len(self.functions)}"
        signature = {"name": name, "inputArg": arguments, "outputArg": results}
        self.functions.append({"signature": signature, "nodeDef": nodes, "ret": returned})
        return name


def _edge_names(names: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
    """Each input's or output's node has its name, unless that is taken or would be misread."""
    names, used = list(names), {*taken, *INHERITED}
    plain = {name for name in names if re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII) and name not in used}
    used |= plain
    spare = (name for number in itertools.count(1) if (name := f"tensor_{number}") not in used)
    return {name: name if name in plain else next(spare) for name in names}


def _in_object_order(names: Iterable[str]) -> list[str]:
    """JavaScript puts an object's integer keys first."""
    return sorted(names, key=lambda name: (0, int(name)) if re.fullmatch(r"0|[1-9][0-9]{0,8}", name) else (1, 0))


def _signature(values: dict[str, Value], nodes: dict[str, str]) -> Json:
    return {
        name: {
            "name": f"{nodes[name]}:0",
            "dtype": _proto_type(value.dtype),
            "tensorShape": _shape(value.inferred_shape),
        }
        for name, value in values.items()
    }


def _placeholder(name: str, value: Value) -> Json:
    attrs = {"dtype": {"type": _proto_type(value.dtype)}, "shape": {"shape": _shape(value.inferred_shape)}}
    return {"name": name, "op": "Placeholder", "attr": attrs}


def _identity(name: str, tensor: str) -> Json:
    return {"name": name, "op": "Identity", "input": [tensor]}


def _shape(shape: Shape | None) -> Json:
    if shape is None:
        return {"unknownRank": True}
    return {"dim": [{"size": str(-1 if size is None else size)} for size in shape]}


def _proto_type(dtype: str) -> str:
    return (dtypes.PROTO_NAMES | dtypes.HANDLES)[dtype]
