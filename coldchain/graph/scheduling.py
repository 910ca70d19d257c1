"""An order of a graph's nodes in which few bytes are alive at once, for runtimes that run them as they are written."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from coldchain.graph.ir import Graph, Node, Value

DYNAMIC_SIZE = 32  # stands in for one that is not known


def ordered(graph: Graph, running: Sequence[Node]) -> list[Node]:
    """The better of the given order and one that goes deepest first and frees memory as soon as it can."""
    given = list(running)
    if graph.effects or any(node.after for node in given):
        return given
    return min(given, _Freeing(graph, given).order(), key=lambda order: peak(graph, order))


def peak(graph: Graph, order: Sequence[Node]) -> int:
    """In elements. Weights do not count."""
    readers, made = graph.readers(order), set(order)
    alive = most = 0
    for node in order:
        alive += sum(map(_elements, node.outputs))
        most = max(most, alive)
        readers.subtract(node.inputs)
        alive -= sum(_elements(x) for x in {*node.inputs, *node.outputs} if x.node in made and not readers[x])
    return most


class _Freeing:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self._readers, self._ends = graph.readers(nodes), [value.node for value in graph.outputs.values()]
        self._users: dict[Value, list[Node]] = defaultdict(list)
        self._depth: dict[Node, int] = {}
        for node in nodes:
            self._depth[node] = 1 + max((self._depth.get(x.node, 0) for x in node.inputs), default=0)
            for x in dict.fromkeys(node.inputs):
                self._users[x].append(node)
        self._done = dict.fromkeys(node for node in nodes if node.op == "Placeholder")

    def order(self) -> list[Node]:
        stack = [(node, False) for node in reversed(self._ends)]
        while stack:
            node, operands_done = stack.pop()
            if node in self._done or node not in self._depth:
                continue
            if operands_done:
                self._run(node)
            else:
                operands = sorted((x.node for x in reversed(node.inputs)), key=lambda each: self._depth.get(each, 0))
                stack += [(node, True), *((operand, False) for operand in operands)]
        return list(self._done)

    def _run(self, first: Node) -> None:
        """Also each node that is then ready, and frees at least as much as it takes."""
        pending = [first]
        while pending:
            node = pending.pop()
            if node in self._done or not (node is first or self._frees(node)):
                continue
            self._done[node] = None
            self._readers.subtract(node.inputs)
            nearly_done = [x for x in node.inputs if 0 < self._readers[x] <= 2]
            pending += (user for x in (*nearly_done, *node.outputs) for user in self._users[x])

    def _frees(self, node: Node) -> bool:
        operands = [x for x in node.inputs if x.node in self._depth]
        if not all(x.node in self._done for x in operands):
            return False
        freed = sum(_elements(x) for x, count in Counter(operands).items() if self._readers[x] == count)
        return freed >= sum(map(_elements, node.outputs))


def _elements(x: Value) -> int:
    return math.prod(DYNAMIC_SIZE if size is None else size for size in x.inferred_shape or ())
