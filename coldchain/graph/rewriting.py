"""The one driver that applies rewrites. A rewrite looks at a node and returns what replaces it, or None."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps

from coldchain.graph import constants, verifying
from coldchain.graph.ir import Graph, Model, Node, UnknownRankError, Value, functions_in

Replacement = Value | Sequence[Value] | None
MAX_SWEEPS = 200
REACH = 12  # no rewrite depends on a node further back than this

_uses: ContextVar[Counter[Value]] = ContextVar("uses")


@dataclass(frozen=True)
class Rewrite:
    ops: tuple[str, ...]
    apply: Callable[[Node], Replacement]


class _Tried:
    """What the last sweep saw. The next one tries only the nodes that lie shortly after a change."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._counts: list[dict[Value, int]] = []

    def stirred(self, nodes: list[Node], uses: Counter[Value]) -> dict[Value, int] | None:
        """The results of the nodes that are new, or whose number of uses is. None before the first sweep."""
        earlier, self._counts = self._counts, [dict(uses), uses]  # as the sweep starts, and as it corrects them
        self.nodes = nodes
        if not earlier:
            return None
        first, last = (counts.get for counts in earlier)
        changed = [x.node for node in nodes for x in node.outputs if not uses.get(x, 0) == first(x) == last(x)]
        return {x: REACH for node in changed for x in node.outputs}


def rewrite(*ops: str) -> Callable[[Callable[[Node], Replacement]], Rewrite]:
    """Declare a rewrite of nodes with these ops. It builds new nodes and changes no old one."""
    return lambda function: Rewrite(ops, function)


def sparing_constants(rules: Sequence[Rewrite]) -> list[Rewrite]:
    """The same rewrites, but not for arithmetic on constants, which is done while writing and reaches no runtime."""

    def sparing(rule: Rewrite) -> Rewrite:
        @wraps(rule.apply)
        def checked(node: Node) -> Replacement:
            return None if node.outputs and constants.is_constant(node.output) else rule.apply(node)

        return Rewrite(rule.ops, checked)

    return [sparing(rule) for rule in rules]


def either_order(node: Node) -> list[tuple[Value, Value]]:
    first, second = node.inputs
    return [(first, second), (second, first)]


def used_once(value: Value) -> bool:
    """Whether a rewrite may absorb this operand without computing it twice."""
    return _uses.get()[value] == 1


def shared(value: Value) -> bool:
    return _uses.get()[value] > 1


def unused(value: Value) -> bool:
    return not _uses.get()[value]


def apply(target: Model | Graph, rewrites: Sequence[Rewrite]) -> None:
    """Rewrite in place, functions included, until nothing applies. Earlier rewrites are tried first."""
    applied: set[str] = set()
    pending = target.roots()[::-1] if isinstance(target, Model) else [target]
    while pending:
        graph, tried = pending.pop(), _Tried()
        for _ in range(MAX_SWEEPS):
            if not (names := sweep(graph, rewrites, tried)):
                break
            applied |= names
        else:
            raise RuntimeError(f"these rewrites undo each other: {names}")
        pending += functions_in(tried.nodes)[::-1]
    if applied:
        verifying.after(",".join(sorted(applied)), target)


def once(model: Model, rewrites: Sequence[Rewrite]) -> None:
    """For rewrites that would apply to their own results again."""
    for graph in model.graphs():
        sweep(graph, rewrites)


@constants.remembering()
def sweep(graph: Graph, rewrites: Sequence[Rewrite], tried: _Tried | None = None) -> set[str]:
    """Visit each node of one graph once, after its operands. Returns the names of the rewrites that applied."""
    by_op: dict[str, list[Callable[[Node], Replacement]]] = defaultdict(list)
    for rule in rewrites:
        for op in rule.ops:
            by_op[op].append(rule.apply)
    nodes = graph.nodes()
    uses = graph.readers(nodes)
    pinned = {*graph.effects, *(each for node in nodes if node.after for each in (node, *node.after))}
    _uses.set(uses)
    replaced: dict[Value, Value] = {}
    applied = set()
    stirred = tried.stirred(nodes, uses) if tried else None
    for node in nodes:
        if is_fed_anew := not replaced.keys().isdisjoint(node.inputs):
            node.inputs = [replaced.get(operand, operand) for operand in node.inputs]
        if stirred is not None and node.outputs and (is_fed_anew or node.outputs[0] not in stirred):
            if not is_fed_anew and stirred.keys().isdisjoint(node.inputs):
                continue
            reach = REACH if is_fed_anew else max([stirred.get(x, 0) for x in node.inputs]) - 1
            for x in node.outputs if reach > 1 else ():
                stirred[x] = reach
        for attempt in () if node in pinned else by_op.get(node.op, ()):
            try:
                result = attempt(node)
            except UnknownRankError:
                continue
            if result:
                for old, new in zip(node.outputs, [result] if isinstance(result, Value) else result, strict=True):
                    replaced[old] = new
                    uses[new] += uses[old] - (new in node.inputs)
                    new.node.name = new.node.name or node.name
                applied.add(attempt.__name__)
                break
    graph.outputs = {name: replaced.get(value, value) for name, value in graph.outputs.items()}
    return applied
