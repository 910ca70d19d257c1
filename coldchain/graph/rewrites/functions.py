"""Loops and branches, for the formats whose runtimes have only While and If."""

from collections.abc import Sequence

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement, rewrite


@rewrite("Case", "StatelessCase")
def case_as_ifs(node: Node) -> Replacement:
    """case(i, [f, *rest]) = f if i == 0 else case(i - 1, rest). Any index out of range takes the last."""
    first, *rest = node.attrs["branches"]

    def taking_index(branch: Graph) -> Graph:
        return Graph(numbered([ops.placeholder("int32", ()), *branch.inputs.values()]), branch.outputs, branch.effects)

    if len(rest) > 1:
        index, *arguments = own = [ops.placeholder(x.dtype, x.inferred_shape) for x in node.inputs]
        other = Graph(numbered(own), numbered(rebuilt(node, [ops.sub(index, 1), *arguments], branches=rest).outputs))
    else:
        other = taking_index(rest[0] if rest else _bound(first, {}))
    results = [(value.dtype, value.inferred_shape) for value in node.outputs]
    operands = [ops.elementwise("Equal", node.inputs[0], 0), *node.inputs]
    return Node("StatelessIf", operands, results, {"then_branch": taking_index(first), "else_branch": other}).outputs


@rewrite("If", "StatelessIf")
def constants_into_branches(node: Node) -> Replacement:
    """A weight is fused, packed and quantized by the op that uses it, so it has to lie beside that op."""
    condition, *arguments = node.inputs
    fixed = {at: x for at, x in enumerate(arguments) if constants.is_constant(x)}
    if not fixed:
        return None
    branches = {key: _bound(node.attrs[key], fixed) for key in ("then_branch", "else_branch")}
    return rebuilt(node, [condition, *(x for at, x in enumerate(arguments) if at not in fixed)], **branches).outputs


@rewrite("While", "StatelessWhile")
def constants_into_loops(node: Node) -> Replacement:
    """The same, for what a loop only hands on."""
    body = node.attrs["body"]
    carried = zip(node.inputs, body.inputs.values(), body.outputs.values(), strict=True)
    fixed = {at: x for at, (x, given, back) in enumerate(carried) if given is back and constants.is_constant(x)}
    kept = [at for at in range(len(node.inputs)) if at not in fixed]
    if not fixed or not kept:
        return None
    body = _bound(body, fixed)
    body.outputs = numbered([value for at, value in enumerate(body.outputs.values()) if at not in fixed])
    results = [(node.outputs[at].dtype, node.outputs[at].inferred_shape) for at in kept]
    attrs = {"cond": _bound(node.attrs["cond"], fixed), "body": body}
    looped = iter(Node(node.op, [node.inputs[at] for at in kept], results, attrs, node.name).outputs)
    return [fixed[at] if at in fixed else next(looped) for at in range(len(node.inputs))]


def numbered(values: Sequence[Value]) -> dict[str, Value]:
    return {str(position): value for position, value in enumerate(values)}


def _bound(function: Graph, arguments: dict[int, Value]) -> Graph:
    """A copy of a function, with constants in place of the inputs at these positions."""
    given = {old: arguments[at] for at, old in enumerate(function.inputs.values()) if at in arguments}
    copies: dict[Node, Node] = {}

    def copied(value: Value) -> Value:
        return given.get(value) or copies[value.node].outputs[value.index]

    for node in function.nodes():
        copies[node] = rebuilt(node, [*map(copied, node.inputs)])
    return Graph(
        numbered([copied(value) for value in function.inputs.values() if value not in given]),
        {name: copied(value) for name, value in function.outputs.items()},
        [copies[node] for node in function.effects],
    )


REWRITES = [case_as_ifs, constants_into_branches, constants_into_loops]
