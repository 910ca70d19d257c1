"""Loops, branches and side effects."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.graph.rewriting import Replacement, rewrite, used_once
from coldchain.targets.tfjs.rewrites.guards import MARK, guard, like

# TF.js runs only what an output needs. Checks and prints may go, but these stay, and are refused by name.
CHANGES = ("Assign", "ResourceScatter", "LookupTableInsert", "LookupTableRemove")


def drop_checks(graph: Graph) -> None:
    """Only effects that change state are kept."""
    for inner in list(graph.graphs()):
        nodes = inner.nodes()
        inner.effects = [node for node in nodes if node.op.startswith(CHANGES)]
        for node in nodes:
            node.after = []


@rewrite("EnsureShape", "CheckNumerics", "CheckNumericsV2", "PlaceholderWithDefault", "Print", "Identity")
def pass_through(node: Node) -> Value:
    return node.inputs[0]


@rewrite("If", "While")
def stateless(node: Node) -> Replacement:
    """TF.js runs both kinds alike, but frees the operands of an `If` too early."""
    return like(node, *node.inputs, op=f"Stateless{node.op}").outputs


@rewrite("Case", "StatelessCase")
def case_as_ifs(node: Node) -> Replacement:
    """case(i, [f, *rest]) = if i == 0 then f else case(i - 1, rest). The last branch takes any other index."""
    index, *arguments = node.inputs
    first, *rest = node.attrs["branches"]
    inner = [ops.placeholder(value.dtype, value.inferred_shape) for value in node.inputs]
    if len(rest) > 1:
        later = like(node, ops.sub(inner[0], 1), *inner[1:], branches=rest).outputs
        otherwise = Graph(_numbered(inner), _numbered(later))
    else:
        otherwise = _with_index((rest or [first])[0], inner[0])
    then = _with_index(first, ops.placeholder("int32", ()))
    results = [(value.dtype, value.inferred_shape) for value in node.outputs]
    operands = [ops.elementwise("Equal", index, 0), index, *arguments]
    return Node("StatelessIf", operands, results, {"then_branch": then, "else_branch": otherwise}).outputs


@rewrite("StatelessIf")
def constants_into_branches(node: Node) -> Replacement:
    """A weight is fused and quantized by the op that uses it, so it has to lie beside that op."""
    condition, *arguments = node.inputs
    fixed = {at: value for at, value in enumerate(arguments) if constants.is_constant(value)}
    if not fixed:
        return None
    branches = {key: _specialized(node.attrs[key], fixed) for key in ("then_branch", "else_branch")}
    return like(
        node, condition, *(value for at, value in enumerate(arguments) if at not in fixed), op=node.op, **branches
    ).outputs


@rewrite("StatelessWhile")
def constants_into_loops(node: Node) -> Replacement:
    """The same, for what a loop carries unchanged."""
    body = node.attrs["body"]
    carried = zip(node.inputs, body.inputs.values(), body.outputs.values(), strict=True)
    fixed = {
        at: value for at, (value, given, back) in enumerate(carried) if given is back and constants.is_constant(value)
    }
    if not fixed or len(fixed) == len(node.inputs):
        return None
    kept = [at for at in range(len(node.inputs)) if at not in fixed]
    body = _specialized(body, fixed)
    body.outputs = _numbered([value for at, value in enumerate(body.outputs.values()) if at in kept])
    results = [(node.outputs[at].dtype, node.outputs[at].inferred_shape) for at in kept]
    attrs = {"cond": _specialized(node.attrs["cond"], fixed), "body": body}
    looped = dict(zip(kept, Node(node.op, [node.inputs[at] for at in kept], results, attrs).outputs, strict=True))
    return [(looped | fixed)[at] for at in range(len(node.inputs))]


@rewrite("StatelessWhile")
def own_tensor_lists(node: Node) -> Replacement:
    """TF.js changes a list in place, so two loop variables must not start from the same one."""
    inputs = [
        like(value.node, *value.node.inputs).output
        if value.op == "TensorListReserve" and not used_once(value)
        else value
        for value in node.inputs
    ]
    return None if inputs == node.inputs else like(node, *inputs).outputs


@guard("StatelessWhile")
def keep_list_items(node: Node) -> Replacement:
    """TF.js frees all that a body does not return, even what it put in a list. So the body returns that too."""
    body, cond = node.attrs["body"], node.attrs["cond"]
    stores = [inner for inner in body.nodes() if inner.op == "TensorListSetItem"]
    for store in stores:
        store.inputs[2] = ops.emit("Identity", store.inputs[2:], store.inputs[2].dtype, None)
    items = [store.inputs[2] for store in stores]

    def widened(function: Graph, results: list[Value]) -> Graph:
        spare = [ops.placeholder(item.dtype, None) for item in items]
        return Graph(_numbered([*function.inputs.values(), *spare]), _numbered([*function.outputs.values(), *results]))

    operands = [*node.inputs, *(ops.const(0, item.dtype) for item in items)]
    results = [(value.dtype, value.inferred_shape) for value in (*node.outputs, *items)]
    loop = Node(node.op, operands, results, {"cond": widened(cond, []), "body": widened(body, items), MARK: True})
    return loop.outputs[: len(node.outputs)] if stores else None


def _numbered(values: list[Value]) -> dict[str, Value]:
    return {str(at): value for at, value in enumerate(values)}


def _with_index(branch: Graph, index: Value) -> Graph:
    return Graph(_numbered([index, *branch.inputs.values()]), branch.outputs, branch.effects)


def _specialized(function: Graph, fixed: dict[int, Value]) -> Graph:
    """A copy without the arguments at these positions, which have these values."""
    arguments = list(function.inputs.values())
    copies = {arguments[at]: value for at, value in fixed.items()}
    for node in function.nodes():
        if any(value in copies for value in node.inputs):
            copy = like(node, *(copies.get(value, value) for value in node.inputs))
            copies |= zip(node.outputs, copy.outputs, strict=True)
    return Graph(
        _numbered([value for at, value in enumerate(arguments) if at not in fixed]),
        {name: copies.get(value, value) for name, value in function.outputs.items()},
        function.effects,
    )


REWRITES = [pass_through, stateless, case_as_ifs, constants_into_branches, constants_into_loops, own_tensor_lists]
