"""A model is a program and its weights. In the program, each weight is a numbered constant that no pass can read.

So what freezing and Grappler make of a program is right for any weights, and is reused for the next checkpoint.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from coldchain.graph.ir import Model, Node, in_order

PREFIX = "parameter "


def of(model: Model) -> list[Node]:
    """The model's weights, in an order that depends on its program alone.

    A small one that decides a size, an index or a branch is part of the program, as Grappler has to see it.
    """
    nodes = [node for graph in model.entries.values() for node in graph.all_nodes()]
    fixed: set[Node] = set()
    for node in nodes:
        if node.op != "Placeholder" and all(operand.node in fixed for operand in node.inputs):
            fixed.add(node)
    steering = set(in_order([node for node in fixed if any("float" not in out.dtype for out in node.outputs)]))
    return [node for node in nodes if node.op == "ImmutableConst" or (node.op == "Variable" and node not in steering)]


def hide(weights: Sequence[Node]) -> None:
    for number, node in enumerate(weights):
        node.op, node.attrs = "ImmutableConst", {"memory_region_name": f"{PREFIX}{number}"}


@contextmanager
def hidden(weights: Sequence[Node]) -> Iterator[None]:
    originals = [(node.op, node.attrs) for node in weights]
    hide(weights)
    yield
    for node, original in zip(weights, originals, strict=True):
        node.op, node.attrs = original


def is_hidden(node: Node) -> bool:
    return node.op == "ImmutableConst" and node.attrs["memory_region_name"].startswith(PREFIX)


def bind(program: Model, weights: Sequence[Node]) -> None:
    for node in filter(is_hidden, program.all_nodes()):
        weight = weights[int(node.attrs["memory_region_name"].removeprefix(PREFIX))]
        node.op, node.attrs = "Const" if weight.op == "Variable" else weight.op, weight.attrs
