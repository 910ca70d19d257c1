"""A model is a program and its weights. In the program, each weight is a numbered constant that no pass can read.

So what freezing and Grappler make of a program is right for any weights, and is reused for the next checkpoint.
"""

from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model, Node, in_order

PREFIX = "parameter "


def of(model: Model) -> list[Node]:
    """The model's weights, in an order that depends on its program alone.

    A small one that decides a size, an index or a branch is part of the program, as Grappler has to see it.
    """
    nodes = dict.fromkeys(node for graph in model.entries.values() for node in graph.all_nodes())
    fixed: set[Node] = set()
    for node in nodes:
        if node.op != "Placeholder" and fixed.issuperset([operand.node for operand in node.inputs]):
            fixed.add(node)
    steering = set(in_order([node for node in fixed if any("float" not in out.dtype for out in node.outputs)]))
    return [node for node in nodes if node.op == "ImmutableConst" or (node.op == "Variable" and node not in steering)]


def take(model: Model) -> Model:
    """Leaves the program. Returns its weights, as the outputs of a model that computes nothing."""
    weights = {}
    for number, node in enumerate(of(model)):
        name, result = f"{PREFIX}{number}", node.output
        weights[name] = Node(node.op, [], [(result.dtype, result.shape)], node.attrs).output
        node.op, node.attrs = "ImmutableConst", {"memory_region_name": name}
    return Model({DEFAULT_ENTRY: Graph({}, weights)})


def is_hidden(node: Node) -> bool:
    return node.op == "ImmutableConst" and node.attrs["memory_region_name"].startswith(PREFIX)


def bind(program: Model, weights: Model, small: str = "Const") -> dict[Node, dict[str, str]]:
    """Returns what `hide` needs to undo this."""
    hidden = {node: node.attrs for node in filter(is_hidden, program.all_nodes())}
    for node, attrs in hidden.items():
        weight = weights.entries[DEFAULT_ENTRY].outputs[attrs["memory_region_name"]].node
        node.op, node.attrs = small if weight.op == "Variable" else weight.op, weight.attrs
    return hidden


def hide(bound: dict[Node, dict[str, str]]) -> None:
    for node, attrs in bound.items():
        node.op, node.attrs = "ImmutableConst", attrs
