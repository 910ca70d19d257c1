"""A source's own assertions as checks, brought out of branches and loops to where every format can make them."""

from collections.abc import Sequence

from coldchain.graph import checks, constants, ops
from coldchain.graph.ir import Graph, Node, Value, in_order

LONGEST_MESSAGE = 300


def of_assert(name: str, operands: Sequence[Value]) -> list[Node]:
    condition, *shown = operands
    if condition.op == "Switch" and condition.node.inputs[0] is condition.node.inputs[1]:
        condition = condition.node.inputs[0]  # TensorFlow 1 only enters an assertion that is going to fail
    if any(node.op in ("Switch", "Enter") for node in in_order([condition.node])):
        return []  # an output that needs TensorFlow 1 control flow is refused, so this guards none
    texts = (constants.evaluate(value) for value in shown if value.op == "Const" and value.dtype == "string")
    words = b" ".join(word for text in texts for word in text.flat).decode(errors="replace")
    return [checks.require(condition, f"The assertion {name} failed. {words}"[:LONGEST_MESSAGE].strip())]


def of_numerics(x: Value, message: bytes) -> Node:
    finite = ops.emit("IsFinite", [ops.emit("Reshape", [x, ops.vector([-1])], x.dtype, (None,))], "bool", (None,))
    return checks.require(ops.reduce("All", finite, [0]), f"{message.decode(errors='replace')}: NaN or infinity.")


def of_ensured_shapes(graph: Graph) -> list[Node]:
    """For the sizes that `tf.ensure_shape` asks for and that shape inference has not proved."""
    found = []
    for node in graph.nodes():
        if node.op == "EnsureShape" and (x := node.inputs[0]).inferred_shape is not None:
            for axis, (known, wanted) in enumerate(zip(x.shape, node.output.shape, strict=True)):
                if known is None and wanted is not None:
                    condition = ops.elementwise("Equal", ops.sizes(x)[axis], wanted)
                    found.append(checks.require(condition, f"Axis {axis} at {node.name} must have size {wanted}."))
    return found


def out_of_branches(node: Node, branches: Sequence[Graph]) -> tuple[Node, list[Node]]:
    """The node with a further result for each check in its branches, and the checks of those results."""
    choice, *passed = node.inputs
    outside: list[Node] = []
    inside: list[Node] = []
    for number, branch in enumerate(branches):
        given = dict(zip(branch.inputs.values(), passed, strict=True))
        for check in branch.effects:
            condition = check.inputs[0]
            if node.op.endswith("If") and number == 0 and given.get(condition) is choice:
                outside.append(checks.restated(check, choice))  # how tf.debugging wraps each one: no branch is left
            else:
                for other in branches:
                    other.outputs[f"check_{len(inside)}"] = condition if other is branch else ops.const(True)
                inside.append(check)
        branch.effects = []
    node, brought_out = _widened(node, [], inside)
    return node, [*outside, *brought_out]


def out_of_loop(node: Node) -> tuple[Node, list[Node]]:
    """The loop carrying whether each check in its body has held so far, and the checks of what it ends with."""
    cond, body = node.attrs["cond"], node.attrs["body"]
    inside, cond.effects, body.effects = body.effects, [], []
    for number, check in enumerate(inside):
        name = f"check_{number}"
        cond.inputs[name], body.inputs[name] = ops.placeholder("bool", ()), ops.placeholder("bool", ())
        body.outputs[name] = checks.all_of([body.inputs[name], check.inputs[0]])
    return _widened(node, [ops.const(True) for _ in inside], inside)


def _widened(node: Node, operands: list[Value], inside: list[Node]) -> tuple[Node, list[Node]]:
    results = [*((value.dtype, value.inferred_shape) for value in node.outputs), *[("bool", ())] * len(inside)]
    wide = Node(node.op, [*node.inputs, *operands], results, node.attrs, node.name)
    return wide, list(map(checks.restated, inside, wide.outputs[len(node.outputs) :]))
