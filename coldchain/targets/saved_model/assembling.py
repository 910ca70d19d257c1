"""A copy of a graph that takes its constants from stored weights."""

from __future__ import annotations

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.targets.saved_model.weights import Stored, Weights, opaque, widen

# Grappler takes 0 * x for 0, though x may be infinite or NaN.
ABSORBED_BY_ZERO = ("Mul", "RealDiv", "Div", "MatMul", "BatchMatMulV2", "BroadcastTo", "Fill")


def assemble(graph: Graph, weights: Weights) -> Graph:
    return _Scope(weights).copy(graph)


class _Scope:
    """An entry point, or a function within it.

    A function is handed its weights as extra arguments, so a loop widens them once and never holds a variable.
    """

    def __init__(self, weights: Weights, outer: _Scope | None = None) -> None:
        self._weights = weights
        self._outer = outer
        self._nodes: dict[Node, Node] = {}
        self._widened: dict[Stored, Value] = {}
        self.borrowed: dict[Value, Value] = {}  # the argument that stands for each value of the outer scope

    def copy(self, graph: Graph) -> Graph:
        for node in constants.split(graph)[0]:
            self._nodes[node] = self._gather_narrow(node) or self._copy_node(node)
        return Graph(
            {name: self._operand(value, None) for name, value in graph.inputs.items()},
            {name: self._operand(value, None) for name, value in graph.outputs.items()},
            [self._nodes[node] for node in graph.effects if node in self._nodes],
        )

    def _copy_node(self, node: Node) -> Node:
        results = [(value.dtype, value.inferred_shape) for value in node.outputs]
        operands = [self._operand(value, node) for value in node.inputs]
        scopes = {function: _Scope(self._weights, self) for function in node.functions}
        functions = {function: scope.copy(function) for function, scope in scopes.items()}
        lent = list(dict.fromkeys(value for scope in scopes.values() for value in scope.borrowed))
        for function, scope in scopes.items():
            arguments = {f"weight:{index}": scope._borrow(value) for index, value in enumerate(lent)}
            functions[function].inputs |= arguments
            if function is node.attrs.get("body"):
                functions[function].outputs |= arguments
                results += [(value.dtype, value.inferred_shape) for value in lent]

        def swapped(attr: object) -> object:
            if isinstance(attr, list):
                return [swapped(item) for item in attr]
            return functions[attr] if isinstance(attr, Graph) else attr

        attrs = {name: swapped(attr) for name, attr in node.attrs.items()}
        copy = Node(node.op, [*operands, *lent], results, attrs, node.name)
        copy.after = [self._nodes[earlier] for earlier in node.after if earlier in self._nodes]
        return copy

    def _gather_narrow(self, node: Node) -> Node | None:
        """gather(widen(w), i) = widen(gather(w, i)): an embedding table is never widened whole."""
        if node.op != "GatherV2" or node.inputs[0].node in self._nodes or node.attrs.get("batch_dims"):
            return None
        table, stored = node.inputs[0], self._weights[node.inputs[0]]
        if not stored.narrow or constants.integers(node.inputs[2]) != [0]:
            return None
        by_row = stored.scale is not None and stored.scale.shape[0] == table.shape[0]
        where = [self._operand(value, node) for value in node.inputs[1:]]
        rows = ops.emit("GatherV2", [self._reach(stored.codes), *where], stored.codes.dtype, node.output.inferred_shape)
        scale = stored.scale and self._reach(stored.scale)
        if scale is not None:  # one scale for all rows is picked by a constant, which drops its first axis
            picked = where if by_row else [ops.const(0, "int32"), where[1]]
            scale = ops.emit("GatherV2", [scale, *picked], scale.dtype, None)
        return widen(rows, scale, stored.dtype, []).node

    def _operand(self, value: Value, consumer: Node | None) -> Value:
        if value.node in self._nodes:
            return self._nodes[value.node].outputs[value.index]
        stored = self._weights[value]
        if stored.narrow:
            return self._wide(stored, consumer)
        reached = self._reach(stored.codes)
        return opaque(reached) if stored.all_zero and consumer and consumer.op in ABSORBED_BY_ZERO else reached

    def _wide(self, stored: Stored, consumer: Node | None) -> Value:
        """Widened only when its first consumer is otherwise ready, or all weights would be wide at once."""
        if self._outer:
            return self._borrow(self._outer._wide(stored, None))
        if stored not in self._widened:
            operands = [self._nodes.get(value.node) for value in consumer.inputs] if consumer else []
            after = [node for node in operands if node and node.op != "Placeholder"][:1]
            self._widened[stored] = widen(stored.codes, stored.scale, stored.dtype, after)
        return self._widened[stored]

    def _reach(self, value: Value) -> Value:
        small = value.op == "Const" and value.node.attrs["value"].nbytes < ops.LARGE_BYTES
        return value if small or not self._outer else self._borrow(self._outer._reach(value))

    def _borrow(self, value: Value) -> Value:
        return self.borrowed.setdefault(value, ops.placeholder(value.dtype, value.inferred_shape))
