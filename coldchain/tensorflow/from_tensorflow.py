"""A GraphDef as our graph, with the shapes that TensorFlow infers for it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from coldchain.core.errors import UnsupportedError
from coldchain.graph import ops
from coldchain.graph.ir import Graph, Node, Shape, Value
from coldchain.tensorflow import attributes, private
from coldchain.tensorflow.to_tensorflow import Exported


def read(exported: Exported) -> Graph:
    with private.GraphForShapes().as_default() as inferred:
        private.import_graph_def(exported.graph_def, name="")
    node_defs = {node_def.name: node_def for node_def in exported.graph_def.node}
    nodes: dict[str, Node] = {}

    def value(tensor: str) -> Value:
        name, _, index = tensor.partition(":")
        return nodes[name].outputs[int(index or 0)]

    ends = [*exported.inputs.values(), *exported.outputs.values(), *exported.effects]
    needed = list(in_order(node_defs, (), ends))
    for name in (node_def.name for node_def in needed if node_def.op in ("NextIteration", "RefNextIteration")):
        raise UnsupportedError(
            f"{name} belongs to a TensorFlow 1 while loop. Call "
            "tf.compat.v1.enable_control_flow_v2() before building the model, and export it again."
        )
    for node_def in needed:
        name = node_def.name
        node = Node(
            node_def.op,
            [value(tensor) for tensor in node_def.input if not tensor.startswith("^")],
            [(out.dtype.base_dtype.name, _shape(out)) for out in inferred.get_operation_by_name(name).outputs],
            name=name if exported.labels is None else exported.labels.get(name, ""),
        )
        implied = attributes.implied(node)
        function_named = partial(_read_function, exported, node)
        for key, kind, _ in attributes.declared(node.op):
            if key not in implied and key in node_def.attr:
                node.attrs[key] = attributes.decode(node_def.attr[key], kind, function_named)
        if node.op == "Const":
            node = ops.const(node.attrs["value"], name=node.name).node
        else:
            node.after = [nodes[tensor[1:]] for tensor in node_def.input if tensor.startswith("^")]
        nodes[name] = node
    return Graph(
        {name: value(tensor) for name, tensor in exported.inputs.items()},
        {name: value(tensor) for name, tensor in exported.outputs.items()},
        [nodes[name] for name in exported.effects],
    )


def _shape(tensor: Any) -> Shape | None:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def in_order(node_defs: Mapping[str, Any], feeds: Iterable[str], fetches: Sequence[str]) -> Iterable[Any]:
    """Each node after its inputs, but for the way back in a TensorFlow 1 loop."""
    fed = set(map(in_full, feeds))

    def producers(tensors: Iterable[str]) -> list[tuple[str, bool]]:
        names = (tensor.lstrip("^").partition(":")[0] for tensor in tensors if in_full(tensor.lstrip("^")) not in fed)
        return [(name, False) for name in names][::-1]

    seen: set[str] = set()
    stack = producers(fetches)
    while stack:
        name, inputs_done = stack.pop()
        if inputs_done:
            yield node_defs[name]
        elif name not in seen:
            seen.add(name)
            stack += [(name, True), *producers(node_defs[name].input)]


def in_full(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"


def _read_function(outer: Exported, caller: Node, name: str) -> Graph:
    """Read the body as a graph of its own, its arguments shaped as the caller passes them."""
    library = {function.signature.name: function for function in outer.graph_def.library.function}
    function = library[name]
    arguments = function.signature.input_arg
    passed = caller.outputs if caller.op.endswith("While") else caller.inputs[len(caller.inputs) - len(arguments) :]
    shapes = [value.inferred_shape for value in passed] if len(passed) == len(arguments) else [None] * len(arguments)

    body = private.graph_pb2.GraphDef(versions=outer.graph_def.versions)
    body.library.function.extend(library[inner] for inner in _called(function.node_def, library))
    for argument, shape in zip(arguments, shapes, strict=True):
        placeholder = body.node.add(name=argument.name, op="Placeholder")
        placeholder.attr["dtype"].type = argument.type
        placeholder.attr["shape"].shape.CopyFrom(private.TensorShape(shape).as_proto())
    flat = {
        spelling: f"{node_def.name}:{index}"
        for node_def in function.node_def
        for index, spelling in enumerate(attributes.result_names(node_def))
    }
    for node_def in function.node_def:
        inputs = [flat.get(tensor, tensor) for tensor in node_def.input]
        attrs = {key: value for key, value in node_def.attr.items() if not key.startswith("_")}
        body.node.add(name=node_def.name, op=node_def.op, input=inputs, attr=attrs)
    returned = {result.name: function.ret[result.name] for result in function.signature.output_arg}
    return read(
        replace(
            outer,
            graph_def=body,
            inputs={argument.name: argument.name for argument in arguments},
            outputs={result: flat.get(tensor, tensor) for result, tensor in returned.items()},
            effects=sorted(function.control_ret.values()),
        )
    )


def _called(node_defs: Iterable[Any], library: dict[str, Any]) -> dict[str, None]:
    attrs = [attr for node_def in node_defs for attr in node_def.attr.values()]
    direct = [function.name for attr in attrs for function in (attr.func, *attr.list.func) if function.name]
    return {name: None for outer in direct for name in (*_called(library[outer].node_def, library), outer)}
