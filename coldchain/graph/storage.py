"""Models in the store, as a line of JSON and the bytes of its small tensors. It refers to large ones by digest."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from coldchain.core.records import Blob, StoredModel
from coldchain.graph import parameters, verifying
from coldchain.graph.ir import Graph, Model, Node
from coldchain.store import blobs
from coldchain.store.arrays import dtype_named, name_of

ALIGNMENT = 16


def save(model: Model) -> StoredModel:
    verifying.after("the stage", model)
    nodes = model.all_nodes()
    document = {"entries": model.entries, "initializer": model.initializer}
    weights = {
        node.attrs["memory_region_name"]: (node.output.size or 0) * np.dtype(node.output.dtype).itemsize
        for node in nodes
        if node.op == "ImmutableConst" and not parameters.is_hidden(node)
    }
    data = bytearray()
    line = json.dumps(document, default=partial(_encode, data), separators=(",", ":"), check_circular=False).encode()
    return StoredModel(
        graph=blobs.put_chunks([line, b"\n", memoryview(data)]),
        weights=[Blob(digest=digest, size=size) for digest, size in weights.items()],
        assets=model.assets,
        nodes=len(nodes),
    )


def load(stored: StoredModel) -> Model:
    line, _, data = blobs.read(stored.graph).partition(b"\n")
    document = json.loads(line, object_hook=partial(_decode, data))
    return Model(document["entries"], document["initializer"], dict(stored.assets))


def _encode(data: bytearray, item: Any) -> Any:
    if isinstance(item, Graph):
        return _encode_graph(item)
    if isinstance(item, np.generic):
        return item.item()
    if item.dtype == object:
        return {"$strings": [text.decode("latin-1") for text in item.flat], "shape": item.shape}
    start = len(data)
    data += item.tobytes() + bytes(-item.nbytes % ALIGNMENT)
    return {"$array": start, "dtype": name_of(item.dtype), "shape": item.shape}


def _encode_graph(graph: Graph) -> dict[str, Any]:
    position = {node: index for index, node in enumerate(graph.nodes())}
    return {
        "$graph": [
            (
                node.op,
                [(position[operand.node], operand.index) for operand in node.inputs],
                [(result.dtype, result.inferred_shape) for result in node.outputs],
                dict(sorted(node.attrs.items())) if len(node.attrs) > 1 else node.attrs,
                node.name,
                [position[earlier] for earlier in node.after],
            )
            for node in position
        ],
        "inputs": [(name, position[value.node], value.index) for name, value in graph.inputs.items()],
        "outputs": [(name, position[value.node], value.index) for name, value in graph.outputs.items()],
        "effects": [position[node] for node in graph.effects],
    }


def _decode(data: bytes, item: dict[str, Any]) -> Any:
    if "$array" in item:
        return np.ndarray(item["shape"], dtype_named(item["dtype"]), data, item["$array"])
    if "$strings" in item:
        return np.array([text.encode("latin-1") for text in item["$strings"]], object).reshape(item["shape"])
    return _decode_graph(item) if "$graph" in item else item


def _decode_graph(item: dict[str, Any]) -> Graph:
    nodes: list[Node] = []
    for dtype in {dtype for _, _, results, *_ in item["$graph"] for dtype, _ in results}:
        with suppress(TypeError):  # strings and resources have no NumPy type
            dtype_named(dtype)
    for op, inputs, results, attrs, name, after in item["$graph"]:
        typed = [(dtype, None if shape is None else tuple(shape)) for dtype, shape in results]
        nodes.append(Node(op, [nodes[at].outputs[index] for at, index in inputs], typed, attrs, name))
        nodes[-1].after = [nodes[at] for at in after]
    return Graph(
        {name: nodes[at].outputs[index] for name, at, index in item["inputs"]},
        {name: nodes[at].outputs[index] for name, at, index in item["outputs"]},
        [nodes[at] for at in item["effects"]],
    )
