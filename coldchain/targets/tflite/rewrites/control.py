"""Loops, branches, and the ends of the subgraphs that they call."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.rewriting import Replacement, rewrite
from coldchain.targets.tflite.rewrites import instead, shape_of

LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf")
CHECKS = ("Assert", "NoOp", "PrintV2")


def drop_checks(model: Model) -> None:
    """TFLite has no assertions. Nothing else that it can run has an effect, so order does not matter either."""
    for graph in (graph for root in model.roots() for graph in root.graphs()):
        earlier = [before for node in graph.nodes() for before in node.after]
        for node in graph.nodes():
            node.after = []
        graph.effects = [node for node in dict.fromkeys([*graph.effects, *earlier]) if _has_effect(node)]


@rewrite("Case", "StatelessCase")
def case_as_branches(node: Node) -> Replacement:
    """case(i, [f, *rest]) = f if i == 0 else case(i - 1, rest). Any index out of range takes the last."""
    first, *rest = node.attrs["branches"]
    index = node.inputs[0]

    def function(call: Graph | None) -> Graph:
        own_index, *arguments = own = [ops.placeholder(x.dtype, x.inferred_shape) for x in node.inputs]
        if call is None:
            results = instead(node, node.op, [ops.sub(own_index, 1), *arguments], branches=rest)
            return Graph(_numbered(own), _numbered(results))
        return Graph(_numbered([own_index, *call.inputs.values()]), call.outputs, call.effects)

    other = function(None if len(rest) > 1 else (rest or [first])[0])
    condition = ops.elementwise("Equal", index, 0)
    return instead(node, "If", [condition, *node.inputs], then_branch=function(first), else_branch=other)


@rewrite(*LOOPS)
def loop(node: Node) -> Replacement:
    """Weights that a loop only hands on move into its functions, where they are stored and packed as weights."""
    body = node.attrs["body"]
    unchanged = [new is old for new, old in zip(body.outputs.values(), body.inputs.values(), strict=True)]
    fixed = {at: x for at, x in enumerate(node.inputs) if unchanged[at] and constants.is_constant(x)}
    body = _bound(body, fixed)
    body.outputs = {name: value for at, (name, value) in enumerate(body.outputs.items()) if at not in fixed}
    carried = [at for at in range(len(node.inputs)) if at not in fixed]
    types = [(node.outputs[at].dtype, node.outputs[at].inferred_shape) for at in carried]
    options = {"condSubgraphIndex": _bound(node.attrs["cond"], fixed), "bodySubgraphIndex": body}
    results = iter(Node("WHILE", [node.inputs[at] for at in carried], types, options, node.name).outputs)
    return [fixed[at] if at in fixed else next(results) for at in range(len(node.inputs))]


@rewrite(*BRANCHES)
def branch(node: Node) -> Replacement:
    condition, *arguments = node.inputs
    fixed = {at: x for at, x in enumerate(arguments) if constants.is_constant(x)}
    return instead(
        node,
        "IF",
        [ops.cast(condition, "bool"), *(x for at, x in enumerate(arguments) if at not in fixed)],
        thenSubgraphIndex=_bound(node.attrs["then_branch"], fixed),
        elseSubgraphIndex=_bound(node.attrs["else_branch"], fixed),
    )


def give_outputs_their_own_tensors(model: Model) -> None:
    """Copy an output that is an input, a constant or another output: the runtime shares and swaps their memory."""
    bodies = {node.attrs["bodySubgraphIndex"] for node in model.all_nodes() if node.op == "WHILE"}
    for graph in (graph for root in model.roots() for graph in root.graphs()):
        inputs = list(graph.inputs.values())
        taken = set(inputs)
        for at, (name, value) in enumerate(graph.outputs.items()):
            handed_on = graph in bodies and inputs[at] is value
            if not handed_on and value.size == 0 and value.dtype != "string":
                # The Python API cannot return an empty tensor that was computed ahead of the call. Casts never are.
                graph.outputs[name] = ops.emit("CAST", [value], value.dtype, value.shape)
            elif not handed_on and (value in taken or constants.is_constant(value)):
                graph.outputs[name] = ops.emit("RESHAPE", [value, shape_of(value)], value.dtype, value.inferred_shape)
            taken.add(value)


def _has_effect(node: Node) -> bool:
    if node.functions:
        return any(_has_effect(inner) for function in node.functions for inner in function.nodes())
    return not node.outputs and node.op not in CHECKS


def _numbered(values: list[Value]) -> dict[str, Value]:
    return {str(position): value for position, value in enumerate(values)}


def _bound(function: Graph, arguments: dict[int, Value]) -> Graph:
    """A copy of a function, which other nodes may call too, with constants in place of some of its inputs."""
    given = {old: arguments[at] for at, old in enumerate(function.inputs.values()) if at in arguments}
    copies: dict[Node, Node] = {}

    def copied(value: Value) -> Value:
        return given.get(value) or copies[value.node].outputs[value.index]

    for node in function.nodes():
        types = [(out.dtype, out.inferred_shape) for out in node.outputs]
        copies[node] = Node(node.op, [copied(x) for x in node.inputs], types, node.attrs, node.name)
    return Graph(
        {name: copied(value) for name, value in function.inputs.items() if value not in given},
        {name: copied(value) for name, value in function.outputs.items()},
        [copies[node] for node in function.effects],
    )


REWRITES = [case_as_branches, loop, branch]
