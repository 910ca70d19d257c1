"""Values that depend on no input. Arithmetic on a large weight stays in the graph until a format is
written, and is then done here, one tensor at a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from coldchain.graph.ir import Graph, Node, Value, in_order
from coldchain.graph.table import EVALUATORS, LEAVES
from coldchain.store.arrays import Array, map_tensor

_known_varying: ContextVar[set[Node] | None] = ContextVar("known_varying", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Remember "no" as well, or a long chain is walked from each of its nodes. Nodes asked about must not change."""
    token = _known_varying.set(set())
    try:
        yield
    finally:
        _known_varying.reset(token)


def is_constant(value: Value) -> bool:
    """Whether `evaluate` can give this value, and it is no larger than what it is made from."""
    if value.node.known_constant or value.node.op in LEAVES:
        return True
    if value.node.op not in EVALUATORS or value.node in (varying := _known_varying.get() or ()):
        return False
    pending, seen = [value.node], set()
    while pending and (node := pending[-1]) not in varying and (node.op in EVALUATORS or node.op in LEAVES):
        if not (pending.pop().known_constant or node.op in LEAVES or node in seen):
            seen.add(node)
            pending += [operand.node for operand in reversed(node.inputs)]
    if pending or not all(map(_can_evaluate, seen)):
        if (remembered := _known_varying.get()) is not None:
            remembered.add(value.node)
        return False
    for node in seen:
        node.known_constant = True
    return True


def evaluate(value: Value) -> Array:
    """The array of a constant value: read-only, and a view of the store's file where that is possible."""
    nodes = in_order([value.node])
    uses = Counter(operand.node for node in nodes for operand in node.inputs)
    arrays: dict[Node, Array] = {}
    for node in nodes:
        arrays[node] = _evaluate_node(node, [arrays[operand.node] for operand in node.inputs])
        for operand in node.inputs:
            uses[operand.node] -= 1
            if not uses[operand.node]:
                del arrays[operand.node]
    return arrays[value.node]


def literal(value: Value) -> Array | None:
    """The array of a small constant, for patterns that look at numbers."""
    return value.node.attrs["value"] if value.node.op == "Const" else None


def scalar(value: Value) -> float | None:
    """The number that a small constant holds everywhere."""
    array = literal(value)
    if array is None or not array.size or array.dtype.kind == "O" or (first := array.item(0)) != array.item(-1):
        return None
    return None if first.imag or (array.size > 2 and (array != first).any()) else float(first.real)


def has_no_nan(value: Value) -> bool:
    array = literal(value)
    return array is not None and not np.isnan(array).any()


def integers(value: Value) -> list[int] | None:
    """Constant axes, sizes or a permutation."""
    array = literal(value)
    return None if array is None else list(map(int, array.ravel().tolist()))


@remembering()
def split(graph: Graph) -> tuple[list[Node], list[Value]]:
    """What a format writes: the nodes that run, and the constant values that those nodes or the outputs use."""
    running = [node for node in graph.nodes() if not (node.outputs and is_constant(node.output))]
    used = [*(operand for node in running for operand in node.inputs), *graph.outputs.values()]
    return running, [value for value in dict.fromkeys(used) if is_constant(value)]


def label(value: Value) -> str:
    """The name of the largest tensor that a constant is made from, which is a weight's path."""
    leaves = [node for node in in_order([value.node]) if node.op in LEAVES]
    return max(leaves, key=lambda leaf: leaf.output.size or 0).name


def _can_evaluate(node: Node) -> bool:
    if node.after or node.attrs.get("batch_dims"):
        return False
    if node.output.size is None or "string" in (node.output.dtype, node.inputs[0].dtype):
        return False
    return node.output.size <= sum(operand.size or 0 for operand in node.inputs)


def _evaluate_node(node: Node, operands: list[Array]) -> Array:
    result = node.output
    if node.op == "Const":
        return np.asarray(node.attrs["value"])
    if node.op == "ImmutableConst":
        return map_tensor(node.attrs["memory_region_name"], result.dtype, result.fixed_shape or ())
    with np.errstate(all="ignore"):
        return np.asarray(EVALUATORS[node.op](node, *operands), result.dtype)
