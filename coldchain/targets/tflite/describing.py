"""What `coldchain inspect` shows of a TFLite file."""

from collections import Counter
from pathlib import Path
from typing import Any

from coldchain.core.records import Signature, TensorSpec
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.targets.base import Description
from coldchain.targets.tflite import reading


def describe(path: Path) -> Description:
    file = reading.read(path)
    subgraphs = file.model.subgraphs
    signatures = {
        reading.text(entry.signatureKey): _signature(subgraphs[entry.subgraphIndex], entry)
        for entry in file.model.signatureDefs or ()
    }
    ops = Counter(file.op(operator) for subgraph in subgraphs for operator in subgraph.operators or ())
    weight_bytes: Counter[str] = Counter()
    for tensor in {tensor.buffer: tensor for tensor in file.tensors()}.values():
        weight_bytes[reading.dtype(tensor)] += file.stored_bytes(tensor)
    return Description(signatures or {DEFAULT_ENTRY: _signature(subgraphs[0], None)}, dict(ops), dict(+weight_bytes))


def _signature(subgraph: Any, entry: Any) -> Signature:
    """A file without signatures is called by its tensors' names."""

    def specs(side: str) -> dict[str, TensorSpec]:
        indices = reading.integers(getattr(subgraph, side))
        named = {subgraph.tensors[at].name: at for at in indices}
        if entry is not None:
            named = {item.name: item.tensorIndex for item in getattr(entry, side) or ()}
        return {reading.text(name): _spec(reading.text(name), subgraph.tensors[at]) for name, at in named.items()}

    return Signature(inputs=specs("inputs"), outputs=specs("outputs"))


def _spec(name: str, tensor: Any) -> TensorSpec:
    shape = tuple(f"{name}_dim{axis}" if size < 0 else size for axis, size in enumerate(reading.shape(tensor)))
    return TensorSpec(dtype=reading.dtype(tensor), shape=shape)
