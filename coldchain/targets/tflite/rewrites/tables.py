"""Lookup tables. LiteRT's map strings to int64 or back; any other table is searched with plain ops."""

from collections.abc import Sequence

import numpy as np

from coldchain.graph import constants, ops, rewriting, vocabularies
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement, rewrite
from coldchain.targets.tflite.builtins import type_code

HASHED = (("string", "int64"), ("int64", "string"))


def embed(model: Model) -> None:
    """Put each table's contents in the file. What fills a table in any other way is left, to be refused."""
    if model.initializer is None:
        return
    contents: dict[str, Sequence[Value]] = {}
    left = []
    for node in model.initializer.effects:
        columns = vocabularies.columns(node, model) if node.op in vocabularies.FILLS else None
        if columns and all(map(constants.is_constant, columns)):
            contents[node.inputs[0].node.attrs.get("shared_name", "")] = [ops.reshape(x, [-1]) for x in columns]
        else:
            left.append(node)
    hashed: dict[str, None] = {}

    def handle(name: str) -> Value:
        keys, values = contents[name]
        options = {"keyDtype": type_code(keys.dtype), "valueDtype": type_code(values.dtype)}
        return ops.emit("tfl.HASHTABLE", [], "resource", (1,), tableId=list(contents).index(name), **options)

    @rewrite("LookupTableFindV2", "LookupTableSizeV2")
    def look_up(node: Node) -> Replacement:
        name = node.inputs[0].node.attrs.get("shared_name")
        if name not in contents:
            return None
        keys, values = contents[name]
        if node.op == "LookupTableSizeV2":
            return ops.const(keys.size, "int64")
        if (keys.dtype, values.dtype) not in HASHED:
            return _searched(keys, values, *node.inputs[1:])
        hashed[name] = None
        return rebuilt(
            node, [handle(name), node.inputs[1], ops.reshape(node.inputs[2], [1])], op="tfl.HASHTABLE_FIND"
        ).outputs

    model.initializer = None
    rewriting.apply(model, [look_up])
    effects = [*left, *(Node("tfl.HASHTABLE_IMPORT", [handle(name), *contents[name]], []) for name in hashed)]
    model.initializer, model.assets = Graph({}, {}, effects) if effects else None, {}


def _searched(keys: Value, values: Value, wanted: Value, default: Value) -> Value:
    """Compare with every key. One more row of values answers where none is equal."""
    hits = ops.elementwise("Equal", ops.reshape(wanted, [-1, 1]), keys)
    count = keys.size or 0
    rows = ops.reduce("Min", ops.select(hits, ops.const(np.arange(count), "int32"), count), [1])
    answers = np.append(constants.evaluate(values), constants.evaluate(default))
    return ops.reshape(ops.gather(ops.const(answers, values.dtype), rows), ops.sizes(wanted))
