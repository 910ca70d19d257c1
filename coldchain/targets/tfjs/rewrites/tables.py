"""Lookup tables, which TF.js fills from a model's initializer before the first call."""

import numpy as np

from coldchain.graph import ops, rewriting
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.rewrites import cleanup
from coldchain.store import blobs
from coldchain.targets.tfjs.rewrites.guards import guard, raw

IMPORTS = ("LookupTableImportV2", "InitializeTableV2", "InitializeTableFromTextFileV2")
LINE_NUMBER, WHOLE_LINE = -1, -2


def inline_vocabularies(model: Model) -> None:
    """Leaves an initializer that imports constants and reads no file, or none if no table is used."""
    if not model.initializer or all(
        node.op != "HashTableV2" for graph in model.entries.values() for node in graph.all_nodes()
    ):
        model.initializer = None
    else:
        files = {value: name for name, value in model.initializer.inputs.items()}
        imports = [node for node in model.initializer.nodes() if node.op in IMPORTS]
        model.initializer = Graph({}, {}, [_as_import(node, files, model) for node in imports])
        for node in model.initializer.nodes():
            node.after = []
        rewriting.apply(model.initializer, [cleanup.drop_identity])
    model.assets = {}


@guard("LookupTableFindV2")
def restore_shape(node: Node) -> Value:
    """TF.js answers with a flat list."""
    found = raw(ops.emit(node.op, node.inputs, node.output.dtype, (None,)))
    shape = ops.emit("Shape", [node.inputs[1]], "int32", (None,))
    return ops.emit("Reshape", [found, shape], node.output.dtype, node.output.inferred_shape)


def _as_import(node: Node, files: dict[Value, str], model: Model) -> Node:
    table, *columns = node.inputs
    if node.op == "InitializeTableFromTextFileV2":
        path = columns[0]
        while path.op == "Identity":
            path = path.node.inputs[0]
        if path not in files:
            return node
        text = blobs.read(model.assets[files[path]])
        columns = [_column(text, node, table, side) for side in ("key", "value")]
    # TF.js gives this op a result, which is how it knows that the op has run.
    return Node("LookupTableImportV2", [table, *columns], [("resource", ())])


def _column(text: bytes, node: Node, table: Value, side: str) -> Value:
    limit = node.attrs.get("vocab_size", -1)
    lines = text.replace(b"\r", b"").removesuffix(b"\n").split(b"\n")[: None if limit < 0 else limit]
    index, dtype = node.attrs[f"{side}_index"], table.node.attrs[f"{side}_dtype"]
    if index == LINE_NUMBER:
        return ops.const(np.arange(len(lines)) + node.attrs.get("offset", 0), dtype, node.name)
    delimiter = node.attrs.get("delimiter", "\t").encode("latin-1")
    cells = lines if index == WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
    return ops.const(cells if dtype == "string" else np.array(cells).astype(dtype), dtype, node.name)
