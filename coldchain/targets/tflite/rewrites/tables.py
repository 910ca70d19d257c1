"""Lookup tables. LiteRT's map strings to int64 or back; any other table is searched with plain ops."""

from collections.abc import Sequence

import numpy as np

from coldchain.graph import constants, ops, rewriting
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.rewriting import Replacement, rewrite
from coldchain.store import blobs
from coldchain.targets.tflite.builtins import type_code
from coldchain.targets.tflite.rewrites import instead

HASHED = (("string", "int64"), ("int64", "string"))
WHOLE_LINE, LINE_NUMBER = -2, -1


def embed(model: Model) -> None:
    """Put each table's contents in the file. What fills a table in any other way is left, to be refused."""
    if model.initializer is None:
        return
    assets = {value: name for name, value in model.initializer.inputs.items()}
    contents: dict[str, Sequence[Value]] = {}
    left = []
    for node in model.initializer.effects:
        name = node.inputs[0].node.attrs.get("shared_name", "") if node.inputs else ""
        if node.op in ("LookupTableImportV2", "InitializeTableV2") and all(map(constants.is_constant, node.inputs[1:])):
            contents[name] = [ops.reshape(column, [-1]) for column in node.inputs[1:]]
        elif node.op == "InitializeTableFromTextFileV2" and node.inputs[1] in assets:
            contents[name] = _columns(node, blobs.read(model.assets[assets[node.inputs[1]]]))
        else:
            left.append(node)
    hashed: dict[str, None] = {}

    def handle(name: str) -> Value:
        keys, values = contents[name]
        options = {"keyDtype": type_code(keys.dtype), "valueDtype": type_code(values.dtype)}
        return ops.emit("HASHTABLE", [], "resource", (1,), tableId=list(contents).index(name), **options)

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
        return instead(node, "HASHTABLE_FIND", [handle(name), node.inputs[1], ops.reshape(node.inputs[2], [1])])

    model.initializer = None
    rewriting.apply(model, [look_up])
    effects = [*left, *(Node("HASHTABLE_IMPORT", [handle(name), *contents[name]], []) for name in hashed)]
    model.initializer, model.assets = Graph({}, {}, effects) if effects else None, {}


def _searched(keys: Value, values: Value, wanted: Value, default: Value) -> Value:
    """Compare with every key. One more row of values answers where none is equal."""
    hits = ops.elementwise("Equal", ops.reshape(wanted, [-1, 1]), keys)
    count = keys.size or 0
    rows = ops.reduce("Min", ops.select(hits, ops.const(np.arange(count), "int32"), count), [1])
    answers = np.append(constants.evaluate(values), constants.evaluate(default))
    return ops.reshape(ops.gather(ops.const(answers, values.dtype), rows), ops.sizes(wanted))


def _columns(node: Node, text: bytes) -> list[Value]:
    lines = text.replace(b"\r", b"").removesuffix(b"\n").split(b"\n")
    if (count := node.attrs.get("vocab_size", -1)) >= 0:
        lines = lines[:count]

    def column(index: int, dtype: str) -> Value:
        if index == LINE_NUMBER:
            return ops.const(np.arange(len(lines)) + node.attrs.get("offset", 0), dtype)
        delimiter = node.attrs.get("delimiter", "\t").encode("latin-1")
        cells = lines if index == WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
        return ops.const(cells if dtype == "string" else np.array(cells).astype(dtype), dtype)

    table = node.inputs[0].node.attrs
    return [column(node.attrs[f"{side}_index"], table[f"{side}_dtype"]) for side in ("key", "value")]
