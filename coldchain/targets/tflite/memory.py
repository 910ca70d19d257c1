"""What takes a model's memory, found from its file without allocating anything."""

from pathlib import Path
from typing import Any

from coldchain.graph import liveness, ops
from coldchain.graph.ir import Graph, Model, Node, Shape, Value
from coldchain.store.arrays import Arrays
from coldchain.targets.tflite import reading


def largest_tensors(path: Path, inputs: Arrays) -> list[tuple[str, int]]:
    file = reading.read(path)
    entries = {}
    for signature in file.model.signatureDefs or ():
        names = {entry.tensorIndex: reading.text(entry.name) for entry in signature.inputs or ()}
        entries[reading.text(signature.signatureKey)] = _graph(file, signature.subgraphIndex, names)
    return liveness.largest_tensors(liveness.entry_for(Model(entries or {"": _graph(file, 0, {})}), inputs), inputs)


def _graph(file: reading.File, index: int, names: dict[int, str]) -> Graph:
    """A subgraph's structure, with ops spelled as TensorFlow would: FullyConnected, Reshape."""
    subgraph = file.model.subgraphs[index]
    tensors, fed = subgraph.tensors, reading.integers(subgraph.inputs)
    values: dict[int, Value] = {at: ops.placeholder(*_type(tensors[at]), reading.text(tensors[at].name)) for at in fed}

    def value(at: int) -> Value:
        return values.get(at) or values.setdefault(
            at, ops.stored("", *_type(tensors[at]), reading.text(tensors[at].name))
        )

    for operator in subgraph.operators or ():
        results = reading.integers(operator.outputs)
        options = vars(operator.builtinOptions) if operator.builtinOptions else {}
        node = Node(
            file.op(operator).title().replace("_", ""),
            [value(at) for at in reading.integers(operator.inputs) if at >= 0],
            [_type(tensors[at]) for at in results],
            {name: _graph(file, at, {}) for name, at in options.items() if name.endswith("SubgraphIndex")},
            "".join(reading.text(tensors[at].name) for at in results[:1]),
        )
        values.update(zip(results, node.outputs, strict=True))
    outputs = {str(at): value(at) for at in reading.integers(subgraph.outputs)}
    return Graph({names.get(at, str(at)): values[at] for at in fed}, outputs)


def _type(tensor: Any) -> tuple[str, Shape]:
    return reading.dtype(tensor), ops.shape_from(reading.shape(tensor))
