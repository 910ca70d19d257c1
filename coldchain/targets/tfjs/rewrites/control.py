"""Loops, branches and side effects."""

from coldchain.graph import checks, ops
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewrites import functions
from coldchain.graph.rewrites.functions import numbered
from coldchain.graph.rewriting import Replacement, rewrite, used_once
from coldchain.targets.tfjs.rewrites.guards import guard


def translate_checks(model: Model) -> list[tuple[Graph, Node]]:
    """TF.js has no assertions, but it will not reshape one element into none."""
    found = []
    for graph, condition in checks.take(model).items():
        size = ops.vector([ops.cast(condition, "int32")])
        graph.effects.append(Node("Reshape", [ops.const([0], "int32"), size], [("int32", (None,))], name="check"))
        found.append((graph, graph.effects[-1]))
    return found


def attach_checks(translated: list[tuple[Graph, Node]]) -> None:
    """TF.js runs only what an output needs, which includes an operand that its op ignores."""
    for graph, check in translated:
        graph.outputs = {
            name: ops.emit("Identity", [value, check.output], value.dtype, value.inferred_shape)
            for name, value in graph.outputs.items()
        }


@rewrite("EnsureShape", "CheckNumerics", "CheckNumericsV2", "PlaceholderWithDefault", "Print", "Identity")
def pass_through(node: Node) -> Value:
    return node.inputs[0]


@rewrite("If", "While")
def stateless(node: Node) -> Replacement:
    """TF.js runs both kinds alike, but frees the operands of an `If` too early."""
    return rebuilt(node, node.inputs, op=f"Stateless{node.op}").outputs


@rewrite("StatelessWhile")
def own_tensor_lists(node: Node) -> Replacement:
    """TF.js changes a list in place, so two loop variables must not start from the same one."""
    inputs = [
        rebuilt(value.node, value.node.inputs).output
        if value.op == "TensorListReserve" and not used_once(value)
        else value
        for value in node.inputs
    ]
    return None if inputs == node.inputs else rebuilt(node, inputs).outputs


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
        return Graph(numbered([*function.inputs.values(), *spare]), numbered([*function.outputs.values(), *results]))

    operands = [*node.inputs, *(ops.const(0, item.dtype) for item in items)]
    results = [(value.dtype, value.inferred_shape) for value in (*node.outputs, *items)]
    loop = Node(node.op, operands, results, {"cond": widened(cond, []), "body": widened(body, items)})
    loop.guarded = True
    return loop.outputs[: len(node.outputs)] if stores else None


REWRITES = [pass_through, stateless, *functions.REWRITES, own_tensor_lists]
