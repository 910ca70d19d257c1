"""Put transforms into a graph, in place and with plain ops."""

from collections import Counter

from coldchain.graph import constants, ops
from coldchain.graph.ir import Model, Node, Value
from coldchain.quantization.transforms import Transform, hadamard
from coldchain.quantization.weights import Operators, Use
from coldchain.store.arrays import Array

DEEPEST_FOLD = 6
ROTATION = "coldchain/rotation"
"""The name of a rotation's matrix."""


class Splicer:
    def __init__(self, model: Model, operators: Operators) -> None:
        self._graphs = [graph for root in model.entries.values() for graph in root.graphs()]
        self._operators = operators
        self._readers = sum((graph.readers(graph.nodes()) for graph in self._graphs), Counter[Value]())
        self._replaced: dict[Value, Value] = {}

    def add(self, transform: Transform, uses: list[Use]) -> None:
        """The weights of these uses will be stored in the transform's basis."""
        layers: dict[tuple[Value, bool], list[tuple[Node, int]]] = {}
        for use in uses:
            if use.x is None:
                self._replaced[use.node.output] = _undone(_with(use.node, use.node.inputs), transform)
            else:
                layers.setdefault((use.node.inputs[use.x], use.flipped), []).append((use.node, use.x))
        for (x, flipped), places in layers.items():
            y = ops.flipped(x) if flipped else x
            if transform.factors is not None:
                folded = self._folded(y, transform.factors, DEEPEST_FOLD) if self._readers[y] == len(places) else None
                y = folded or ops.mul(y, ops.const(transform.factors, name="factors"))
            y = _mixed(y, hadamard(transform.rotation)) if transform.rotation else y
            y = ops.flipped(y) if flipped else y
            for node, position in places:
                node.inputs[position] = y

    def finish(self) -> dict[Value, Value]:
        """Returns what now stands for the result of each lookup."""
        for graph in self._graphs:
            graph.outputs = {name: self._replaced.get(value, value) for name, value in graph.outputs.items()}
            while stale := [node for node in graph.nodes() if self._replaced.keys() & node.inputs]:
                for node in stale:
                    node.inputs = [self._replaced.get(value, value) for value in node.inputs]
        return self._replaced

    def _folded(self, x: Value, factors: Array, depth: int) -> Value | None:
        """x f at no cost, where x is made with a constant for each channel, as a norm's result is."""
        if (x.inferred_shape or ())[-1:] != factors.shape:
            return None
        if constants.is_constant(x):
            return (
                ops.const(constants.evaluate(x) * factors, name=constants.label(x)) if x.size == len(factors) else None
            )
        node, operator = x.node, self._operators.get(x.op)
        if not depth or not operator or any(node.attrs.values()) or node.after:
            return None
        parts = [
            self._folded(operand, factors, depth - 1)
            if operand.dtype == "float32" and (self._readers[operand] == 1 or constants.is_constant(operand))
            else None
            for operand in (node.inputs if operator.kind in ("sum", "multiple", "reshape") else ())
        ]
        if operator.kind == "sum":
            return _with(node, [part for part in parts if part]) if all(parts) else None
        at, part = next(((at, part) for at, part in enumerate(parts) if part), (0, None))
        return part and _with(node, [*node.inputs[:at], part, *node.inputs[at + 1 :]])


def _with(node: Node, operands: list[Value]) -> Value:
    copy = Node(node.op, operands, [(node.output.dtype, node.output.inferred_shape)], node.attrs, node.name)
    copy.after = node.after
    return copy.output


def _undone(rows: Value, transform: Transform) -> Value:
    rows = _mixed(rows, hadamard(transform.rotation).T) if transform.rotation else rows
    return rows if transform.factors is None else ops.mul(rows, ops.const(transform.factors, name="factors"))


def _mixed(x: Value, matrix: Array) -> Value:
    blocks = ops.matmul(ops.reshape(x, [-1, len(matrix)]), ops.const(matrix, name=ROTATION))
    return ops.reshape(blocks, ops.sizes(x))
