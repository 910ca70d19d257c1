"""Lookup tables: only those that the entry points use are filled, and equal ones are filled once."""

from collections import defaultdict
from pathlib import Path

from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Files, digest_of
from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model, Node, Value, in_order
from coldchain.graph.table import LEAVES
from coldchain.quantization.weights import identity
from coldchain.sources.tensorflow import refusals
from coldchain.sources.tensorflow.opened import Startup
from coldchain.store import blobs


def add_initializer(model: Model, startup: Startup) -> None:
    handles: dict[str, list[Node]] = defaultdict(list)
    for node in model.all_nodes():
        if node.op == "HashTableV2":
            handles[node.name].append(node)
    if not handles:
        return
    fills = {fill.inputs[0].node.name: fill for fill in startup.fills}
    if empty := [name for name in handles if name not in fills]:
        raise UnsupportedError(
            f"Nothing fills the lookup tables {', '.join(empty)} when the model is loaded. Export it again with "
            "the tables as attributes of the saved object, or with main_op=tf.compat.v1.tables_initializer()."
        )
    paths: dict[str, Value] = {}
    distinct: dict[str, Node] = {}
    for name, nodes in handles.items():
        fill = fills[name]
        needed = in_order([operand.node for operand in fill.inputs[1:]])
        refusals.check(f"The initializer of the table {name}", needed, needed)
        if "TextFile" in fill.op:
            asset = _add_asset(model.assets, name, startup.assets.get(fill.inputs[1]))
            fill.inputs[1] = paths.setdefault(asset, ops.placeholder("string", (), asset))
        kept = distinct.setdefault(_contents(fill) or name, fill)
        table = kept.inputs[0].node
        if kept is fill:
            table.name = f"table_{len(distinct) - 1}"
            table.attrs = {key: table.attrs[key] for key in ("key_dtype", "value_dtype")}
            # Without node name sharing, TensorFlow's loader gives each mention of the name a table of its own.
            table.attrs |= {"shared_name": table.name, "use_node_name_sharing": True}
        for node in nodes:
            node.attrs, node.name = table.attrs, table.name
    model.initializer = Graph(paths, {}, list(distinct.values()))


def _add_asset(assets: Files, table: str, file: Path | None) -> str:
    """Copies a table's file into the store, and gives its name. Files with the same bytes become one."""
    if file is None:
        raise UnsupportedError(
            f"The table {table} is read from a file outside the SavedModel. Export it again with the file as a "
            "tf.saved_model.Asset, or in `assets_collection`."
        )
    with file.open("rb") as stream:
        blob = blobs.put_chunks(iter(lambda: stream.read(2**20), b""))
    unused = blob.digest if file.name in assets else file.name
    name = next((name for name in assets if assets[name] == blob), unused)
    assets[name] = blob
    return name


def _contents(fill: Node) -> str | None:
    """Equal for tables that are sure to hold the same pairs."""
    table, *operands = fill.inputs
    if any(value.op not in ("Placeholder", *LEAVES) for value in operands):
        return None
    sources = [value.node.name if value.op == "Placeholder" else identity(value) for value in operands]
    return digest_of(fill.op, fill.attrs, table.node.attrs["key_dtype"], table.node.attrs["value_dtype"], sources)
