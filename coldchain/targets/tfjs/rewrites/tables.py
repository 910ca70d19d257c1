"""Lookup tables, which TF.js fills from a model's initializer before the first call."""

from coldchain.graph import ops, rewriting, vocabularies
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.rewrites import cleanup
from coldchain.targets.tfjs.rewrites.guards import guard, raw


def inline_vocabularies(model: Model) -> None:
    """Leaves an initializer that imports constants and reads no file, or none if no table is used."""
    if not model.initializer or all(
        node.op != "HashTableV2" for graph in model.entries.values() for node in graph.all_nodes()
    ):
        model.initializer = None
    else:
        imports = [node for node in model.initializer.nodes() if node.op in vocabularies.FILLS]
        model.initializer = Graph({}, {}, [_as_import(node, model) for node in imports])
        for node in model.initializer.nodes():
            node.after = []
        rewriting.apply(model.initializer, [cleanup.drop_identity])
    model.assets = {}


@guard("LookupTableFindV2")
def restore_shape(node: Node) -> Value:
    """TF.js answers with a flat list, and fails on an empty one. So one more key goes in front."""
    table, keys, default = node.inputs
    flat = ops.emit("Reshape", [keys, ops.vector([-1])], keys.dtype, (None,))
    padded = ops.concat([ops.const([b"" if keys.dtype == "string" else 0], keys.dtype), flat], 0)
    found = ops.slice_(raw(ops.emit(node.op, [table, padded, default], node.output.dtype, (None,))), [1], [-1])
    shape = ops.emit("Shape", [keys], "int32", (None,))
    return ops.emit("Reshape", [found, shape], node.output.dtype, node.output.inferred_shape)


def _as_import(node: Node, model: Model) -> Node:
    columns = vocabularies.columns(node, model)
    # TF.js gives this op a result, which is how it knows that the op has run.
    return Node("LookupTableImportV2", [node.inputs[0], *columns], [("resource", ())]) if columns else node
