"""Lookup tables: only those that the entry points use are filled, and equal ones are filled once."""

from collections import defaultdict

from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Blob, digest_of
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
    files = _Assets(model, startup)
    distinct: dict[str, Node] = {}
    for name, nodes in handles.items():
        fill = fills[name]
        needed = in_order([operand.node for operand in fill.inputs[1:]])
        refusals.check(f"The initializer of the table {name}", needed, needed)
        if "TextFile" in fill.op:
            fill.inputs[1] = files.placeholder(name, fill.inputs[1])
        kept = distinct.setdefault(_contents(fill) or name, fill)
        table = kept.inputs[0].node
        if kept is fill:
            table.name = f"table_{len(distinct) - 1}"
            table.attrs = {key: table.attrs[key] for key in ("key_dtype", "value_dtype")}
            # Without node name sharing, TensorFlow's loader gives each mention of the name a table of its own.
            table.attrs |= {"shared_name": table.name, "use_node_name_sharing": True}
        for node in nodes:
            node.attrs, node.name = table.attrs, table.name
    model.initializer = Graph(files.placeholders, {}, list(distinct.values()))


class _Assets:
    """Copies the files that tables read into the store. Files with the same bytes become one."""

    def __init__(self, model: Model, startup: Startup) -> None:
        self.placeholders: dict[str, Value] = {}
        self._assets, self._paths = model.assets, startup.assets
        self._names: dict[Blob, str] = {}

    def placeholder(self, table: str, path: Value) -> Value:
        file = self._paths.get(path)
        if file is None:
            raise UnsupportedError(
                f"The table {table} is read from a file outside the SavedModel. Export it again with the file as a "
                "tf.saved_model.Asset, or in `assets_collection`."
            )
        with file.open("rb") as stream:
            blob = blobs.put_chunks(iter(lambda: stream.read(2**20), b""))
        name = self._names.setdefault(blob, file.name if file.name not in self._assets else blob.digest)
        self._assets[name] = blob
        return self.placeholders.setdefault(name, ops.placeholder("string", (), name))


def _contents(fill: Node) -> str | None:
    """Equal for tables that are sure to hold the same pairs."""
    table, *operands = fill.inputs
    if any(value.op not in ("Placeholder", *LEAVES) for value in operands):
        return None
    sources = [value.node.name if value.op == "Placeholder" else identity(value) for value in operands]
    return digest_of(fill.op, fill.attrs, table.node.attrs["key_dtype"], table.node.attrs["value_dtype"], sources)
