"""What fills a model's lookup tables, as constants, for the formats that read no files."""

import numpy as np

from coldchain.graph import ops
from coldchain.graph.ir import Model, Node, Value
from coldchain.store import blobs

FILLS = ("LookupTableImportV2", "InitializeTableV2", "InitializeTableFromTextFileV2")
LINE_NUMBER, WHOLE_LINE = -1, -2


def columns(fill: Node, model: Model) -> list[Value] | None:
    """The keys and values that a node of the initializer puts in its table. None for a file outside the model."""
    table, *operands = fill.inputs
    if fill.op != "InitializeTableFromTextFileV2":
        return operands
    path = operands[0]
    while path.op == "Identity":
        path = path.node.inputs[0]
    files = {value: name for name, value in (model.initializer.inputs if model.initializer else {}).items()}
    if path not in files:
        return None
    limit, delimiter = fill.attrs.get("vocab_size", -1), fill.attrs.get("delimiter", "\t").encode("latin-1")
    text = blobs.read(model.assets[files[path]])
    lines = text.replace(b"\r", b"").removesuffix(b"\n").split(b"\n")[: None if limit < 0 else limit]

    def column(index: int, dtype: str) -> Value:
        if index == LINE_NUMBER:
            return ops.const(np.arange(len(lines)) + fill.attrs.get("offset", 0), dtype, fill.name)
        cells = lines if index == WHOLE_LINE else [line.split(delimiter)[index] for line in lines]
        return ops.const(cells if dtype == "string" else np.array(cells).astype(dtype), dtype, fill.name)

    return [column(fill.attrs[f"{side}_index"], table.node.attrs[f"{side}_dtype"]) for side in ("key", "value")]
