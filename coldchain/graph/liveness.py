"""Which tensors are alive at once when a graph runs, found without running it."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.table import VIEWS
from coldchain.store.arrays import Arrays

SHOWN = 5

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    description: str
    nbytes: int


def entry_for(model: Model, inputs: Arrays) -> Graph:
    """The entry point that takes these inputs, or else the first."""
    return max(model.entries.values(), key=lambda graph: graph.inputs.keys() == inputs.keys())


def largest_tensors(graph: Graph, inputs: Arrays) -> list[tuple[str, int]]:
    """Descriptions and bytes of the largest tensors, weights included, at the moment when most bytes are alive.

    Dynamic sizes are estimated from the inputs' sizes, and their tensors are described as "about".
    """
    given = {value: inputs[name].shape for name, value in graph.inputs.items() if name in inputs}
    tensors = [*_weights(graph), *_at_peak(graph, given)]
    return [(each.description, each.nbytes) for each in sorted(tensors, key=lambda each: -each.nbytes)[:SHOWN]]


def _weights(graph: Graph) -> list[Tensor]:
    values = [value for inner in graph.graphs() for value in constants.split(inner)[1]]
    return [_tensor(f"weight {constants.label(value)}", value, value.fixed_shape or ()) for value in values]


def _at_peak(graph: Graph, given: dict[Value, Sizes]) -> list[Tensor]:
    running, _ = constants.split(graph)
    shapes = dict(given)
    owner: dict[Value, Value] = {}
    for node in running:
        for value in node.outputs:
            shapes.setdefault(value, _estimate(value, shapes))
            owner[value] = owner.get(node.inputs[0], value) if node.op in VIEWS else value
    needed = [*(value for node in running for value in node.inputs), *graph.outputs.values()]
    uses = Counter(owner[value] for value in needed if value in owner)

    alive: dict[Value, Tensor] = {}
    peak: list[Tensor] = []
    total = most = 0
    for node in running:
        for value in (value for value in node.outputs if owner[value] is value):
            alive[value] = _tensor(f"{node.op} {node.name}", value, shapes[value])
            total += alive[value].nbytes
        inner = _within(node, shapes)
        if (now := total + sum(tensor.nbytes for tensor in inner)) > most:
            most, peak = now, [*alive.values(), *inner]
        uses.subtract(owner[value] for value in node.inputs if value in owner)
        for value in (*node.inputs, *node.outputs):
            if owner.get(value) in alive and not uses[owner[value]]:
                total -= alive.pop(owner[value]).nbytes
    return peak


def _within(node: Node, shapes: dict[Value, Sizes]) -> list[Tensor]:
    """The peak of a loop's or a branch's costliest function."""
    peaks = []
    for function in node.functions:
        passed = zip(reversed(function.inputs.values()), reversed(node.inputs), strict=False)
        peaks.append(_at_peak(function, {inner: shapes[outer] for inner, outer in passed if outer in shapes}))
    return max(peaks, key=lambda tensors: sum(tensor.nbytes for tensor in tensors), default=[])


def _estimate(value: Value, shapes: dict[Value, Sizes]) -> Sizes:
    """Dynamic axes take the sizes of the operands' dynamic axes. A reshape keeps its operand's size."""
    operands = [operand for operand in value.node.inputs if operand in shapes]
    if value.inferred_shape is None:
        return max((shapes[operand] for operand in operands), key=math.prod, default=())
    wanted = value.shape.count(None)
    if not wanted:
        return value.fixed_shape or ()
    if value.op in ("Reshape", "BroadcastTo", "Fill", "Range"):  # their sizes come from other tensors' shapes
        operands += _measured(value.node, shapes)
    dynamic = sorted((_dynamic_sizes(operand, shapes[operand]) for operand in operands), key=len, reverse=True)
    sizes = [size for each in dynamic for size in each][:wanted]
    sizes += [sizes[-1] if sizes else 1] * (wanted - len(sizes))
    shape = [sizes.pop(0) if size is None else size for size in value.shape]
    if value.op in VIEWS and value.node.inputs[0] in shapes:
        last = max(axis for axis, size in enumerate(value.shape) if size is None)
        shape[last] = 1
        shape[last] = max(math.prod(shapes[value.node.inputs[0]]) // max(math.prod(shape), 1), 1)
    return tuple(shape)


def _dynamic_sizes(value: Value, sizes: Sizes) -> list[int]:
    return [size for size, known in zip(sizes, value.inferred_shape or (), strict=False) if known is None]


def _measured(node: Node, shapes: dict[Value, Sizes]) -> list[Value]:
    """The tensors whose shapes a node's integer operands are computed from."""
    found, pending, seen = [], list(node.inputs), set()
    while pending:
        value = pending.pop(0)
        if value.op == "Shape":
            found += [operand for operand in value.node.inputs if operand in shapes]
        elif value.dtype == "int32" and value.size is not None and value not in seen:
            seen.add(value)
            pending += value.node.inputs
    return found


def _tensor(title: str, value: Value, shape: Sizes) -> Tensor:
    width = 8 if value.dtype in ("string", "resource", "variant") else np.dtype(value.dtype).itemsize
    about = "about " if value.fixed_shape is None else ""
    return Tensor(f"{title.strip()}: {about}{value.dtype}{list(shape)}", math.prod(shape) * width)
