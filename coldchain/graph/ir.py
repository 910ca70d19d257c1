"""A graph of TensorFlow ops as plain Python objects, so that building and rewriting it needs no TensorFlow.

Ops, their operands and their attributes are TensorFlow's. Attributes that follow from the operands and
results (`T`, `N`, `Tidx`, `DstT`, `output_shapes`, ...) are left out. Four ops have no operands:

    Placeholder      an input of a graph
    Const            a small tensor, in attrs["value"]
    Variable         a small weight before freezing, in attrs["value"]
    ImmutableConst   a large tensor in the store, its digest in attrs["memory_region_name"]
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from coldchain.core.records import Files

Shape = tuple[int | None, ...]
"""None is a dynamic dimension."""

DEFAULT_ENTRY = "serving_default"


class UnknownRankError(Exception):
    """Only TensorFlow sources have such values. A rewrite that meets one does not apply."""


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """One result of a node. `dtype` is TensorFlow's name for the type: float32, int32, bool, string, ..."""

    node: Node
    index: int
    dtype: str
    inferred_shape: Shape | None

    @property
    def shape(self) -> Shape:
        if self.inferred_shape is None:
            raise UnknownRankError(self.node.name)
        return self.inferred_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        """The shape, if no part of it is dynamic."""
        if self.inferred_shape is None or None in self.inferred_shape:
            return None
        return self.inferred_shape  # type: ignore[return-value]

    @property
    def size(self) -> int | None:
        shape = self.inferred_shape
        return None if shape is None or None in shape else math.prod(shape)  # type: ignore[arg-type]

    @property
    def op(self) -> str:
        return self.node.op

    def __repr__(self) -> str:
        return f"{self.op}:{self.index} {self.dtype}{self.inferred_shape}"


class Node:
    """One op. An attribute is a bool, int, float, str, array, Graph (a function) or a list of these.

    A type attribute is a dtype's name, and a shape attribute a list of sizes (None for unknown rank).
    `name` is for people: a weight's path, or the layer or source line that an op came from.
    """

    __slots__ = ("after", "attrs", "guarded", "inputs", "known_constant", "name", "op", "outputs")

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value],
        results: Iterable[tuple[str, Shape | None]],
        attrs: dict[str, Any] | None = None,
        name: str = "",
    ) -> None:
        self.op = op
        self.inputs = list(inputs)
        self.outputs = [Value(self, index, dtype, shape) for index, (dtype, shape) in enumerate(results)]
        self.attrs = attrs or {}
        self.name = name
        self.after: list[Node] = []  # control dependencies
        self.guarded = False  # a rewrite has wrapped it, and must not do so again; not stored
        self.known_constant = False  # a rewrite may turn operands into constants, but never the reverse; not stored

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def functions(self) -> list[Graph]:
        found = []
        for attr in self.attrs.values():
            if type(attr) is Graph:
                found.append(attr)
            elif type(attr) is list and attr and type(attr[0]) is Graph:
                found += attr
        return found

    def __repr__(self) -> str:
        return f"{self.op}{self.inputs} -> {[(out.dtype, out.inferred_shape) for out in self.outputs]}"


@dataclass(eq=False)
class Graph:
    """An entry point, or the function of a loop or branch, which is called by position and captures nothing."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    effects: list[Node] = field(default_factory=list)  # nodes to run though no output needs them

    def nodes(self) -> list[Node]:
        """The inputs and all that the effects and then the outputs need, each node after its operands."""
        inputs, outputs = ([value.node for value in ends.values()] for ends in (self.inputs, self.outputs))
        return in_order([*inputs, *self.effects, *outputs])

    def readers(self, nodes: Iterable[Node]) -> Counter[Value]:
        """How often these nodes and the outputs use each value."""
        return Counter([operand for node in nodes for operand in node.inputs] + [*self.outputs.values()])

    def graphs(self) -> Iterator[Graph]:
        """This graph and the functions within it, at any depth."""
        yield self
        for function in functions_in(self.nodes()):
            yield from function.graphs()

    def all_nodes(self) -> list[Node]:
        own = self.nodes()
        return own + [inner for function in functions_in(own) for inner in function.all_nodes()]


@dataclass(eq=False)
class Model:
    """Entry points by name, and what fills their lookup tables (matched by `shared_name`) at load time.

    The initializer's inputs are file paths, each named after the file in `assets` that it is given.
    """

    entries: dict[str, Graph]
    initializer: Graph | None = None
    assets: Files = field(default_factory=dict)

    def roots(self) -> list[Graph]:
        return [*self.entries.values(), *([self.initializer] if self.initializer else [])]

    def graphs(self) -> list[Graph]:
        return [graph for root in self.roots() for graph in root.graphs()]

    def all_nodes(self) -> list[Node]:
        return [node for graph in self.roots() for node in graph.all_nodes()]


def dialect(op: str) -> str:
    """Empty for TensorFlow's ops. A runtime's own are spelt like `tfl.ADD`."""
    return op.rpartition(".")[0]


def functions_in(nodes: Iterable[Node]) -> list[Graph]:
    """Constants and nodes without attributes hold none, and are most of a graph."""
    return [function for node in nodes if node.attrs and "value" not in node.attrs for function in node.functions]


def in_order(ends: Sequence[Node]) -> list[Node]:
    """Depth-first, with a stack of its own: graphs are deeper than Python's recursion limit."""
    done: dict[Node, None] = {}
    stack: list[Node | None] = [*reversed(ends)]  # None comes up when the operands of the last waiting node are done
    waiting: list[Node] = []
    while stack:
        if (node := stack.pop()) is None:
            done[waiting.pop()] = None
        elif node in done:
            continue
        elif node.inputs or node.after:
            waiting.append(node)
            stack.append(None)
            stack += node.after
            for value in reversed(node.inputs):
                stack.append(value.node)
        else:
            done[node] = None
    return list(done)
