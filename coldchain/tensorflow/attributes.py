"""Op attributes, between TensorFlow's protobufs and the plain values of our graph."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from coldchain.core.errors import UnsupportedError
from coldchain.graph.ir import Graph, Node
from coldchain.graph.table import CONTROL_FLOW
from coldchain.tensorflow import private

LIST_FIELDS = {"int": "i", "float": "f", "bool": "b", "string": "s"}


def definition(op: str) -> Any:
    found = private.op_def_registry.get(op)
    if found is None:
        raise UnsupportedError(f"{op} is not a core TensorFlow op. Export the model without it.")
    return found


@cache
def declared(op: str) -> list[tuple[str, str, Any]]:
    """The name, kind and default of each attribute. Reading a protobuf again for each node is slow."""
    return [
        (attr.name, attr.type, attr.default_value if attr.HasField("default_value") else None)
        for attr in definition(op).attr
    ]


def implied(node: Node) -> dict[str, Any]:
    """The attributes that follow from a node's operands and results."""
    attrs = dict(_implied_by_types(node.op, *(tuple(x.dtype for x in ends) for ends in (node.inputs, node.outputs))))
    if node.op in CONTROL_FLOW:
        attrs["output_shapes"] = [value.inferred_shape for value in node.outputs]
    if node.op in ("Placeholder", "PlaceholderWithDefault", "ImmutableConst"):
        attrs["shape"] = node.output.inferred_shape
    return attrs


def encode(value: Any, kind: str, name_of: Callable[[Graph], str]) -> Any:
    def one(item: Any, kind: str) -> Any:
        match kind:
            case "string":
                return item.encode("latin-1")
            case "type":
                return private.as_dtype(item).as_datatype_enum
            case "shape":
                return private.TensorShape(item).as_proto()
            case "tensor":
                return private.tensor_util.make_tensor_proto(item)
            case "func":
                return {"name": name_of(item)}
        return item

    element = kind.removeprefix("list(").removesuffix(")")
    field = LIST_FIELDS.get(element, element)
    if element == kind:
        return private.attr_value_pb2.AttrValue(**{field: one(value, kind)})
    return private.attr_value_pb2.AttrValue(list={field: [one(item, element) for item in value]})


def decode(attr: Any, kind: str, function_named: Callable[[str], Graph]) -> Any:
    def one(item: Any, kind: str) -> Any:
        match kind:
            case "string":
                return item.decode("latin-1")
            case "type":
                return private.as_dtype(item).name
            case "shape":
                return None if item.unknown_rank else private.TensorShape(item).as_list()
            case "tensor":
                return np.asarray(private.tensor_util.MakeNdarray(item))
            case "func":
                return function_named(item.name)
        return item

    element = kind.removeprefix("list(").removesuffix(")")
    field = LIST_FIELDS.get(element, element)
    if element == kind:
        return one(getattr(attr, field), kind)
    return [one(item, element) for item in getattr(attr.list, field)]


def result_names(node_def: Any) -> list[str]:
    """How a function's body spells each result of a node: `node:argument:index`."""
    names = []
    for argument in definition(node_def.op).output_arg:
        count = 1
        if argument.number_attr:
            count = node_def.attr[argument.number_attr].i
        elif argument.type_list_attr:
            count = len(node_def.attr[argument.type_list_attr].list.type)
        names += [f"{node_def.name}:{argument.name}:{index}" for index in range(count)]
    return names


@cache
def _implied_by_types(op: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> dict[str, Any]:
    return _implied_by(definition(op).input_arg, list(inputs)) | _implied_by(definition(op).output_arg, list(outputs))


def _implied_by(arguments: Sequence[Any], dtypes: list[str]) -> dict[str, Any]:
    if sum(bool(argument.number_attr or argument.type_list_attr) for argument in arguments) > 1:
        return {}  # where one list ends and the next begins cannot be told, so these stay on the node
    attrs: dict[str, Any] = {}
    listed = len(dtypes) - len(arguments) + 1
    for argument in arguments:
        count = listed if argument.number_attr or argument.type_list_attr else 1
        own, dtypes = dtypes[:count], dtypes[count:]
        if argument.type_list_attr:
            attrs[argument.type_list_attr] = own
        if argument.number_attr:
            attrs[argument.number_attr] = count
        if argument.type_attr and own:
            attrs[argument.type_attr] = own[0]
    return attrs
