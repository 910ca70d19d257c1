"""Loops, branches, and the ends of the subgraphs that they call."""

from coldchain.graph import checks, constants, ops
from coldchain.graph.ir import Model, Node, Value, in_order
from coldchain.graph.ops import rebuilt, shape_of
from coldchain.graph.rewrites import functions
from coldchain.graph.rewriting import Replacement, rewrite
from coldchain.graph.table import BRANCHES, LOOPS


def translate_checks(model: Model) -> None:
    """TFLite has no assertions, but it runs every op, and will not gather past the end.

    Nothing reads the result, so no tensor of the model becomes dynamic and no delegate loses an op.
    """
    for graph, condition in checks.take(model).items():
        index = ops.reshape(ops.cast(ops.emit("LogicalNot", [condition], "bool", ()), "int32"), [1])
        gather = ops.emit("tfl.GATHER", [ops.const([0], "int32"), index], "int32", (1,), axis=0, batchDims=0).node
        gather.name = "check"
        graph.effects.append(gather)


@rewrite(*LOOPS)
def loop(node: Node) -> Replacement:
    return rebuilt(
        node, node.inputs, op="tfl.WHILE", condSubgraphIndex=node.attrs["cond"], bodySubgraphIndex=node.attrs["body"]
    ).outputs


@rewrite(*BRANCHES)
def branch(node: Node) -> Replacement:
    operands = [ops.cast(node.inputs[0], "bool"), *node.inputs[1:]]
    then, otherwise = node.attrs["then_branch"], node.attrs["else_branch"]
    return rebuilt(node, operands, op="tfl.IF", thenSubgraphIndex=then, elseSubgraphIndex=otherwise).outputs


def give_outputs_their_own_tensors(model: Model) -> None:
    """Copy an output that is an input, a constant or another output: the runtime shares and swaps their memory."""
    roots = model.roots()
    bodies = {node.attrs["bodySubgraphIndex"] for node in model.all_nodes() if node.op == "tfl.WHILE"}
    for graph in model.graphs():
        inputs = list(graph.inputs.values())
        taken = set(inputs)
        for at, (name, value) in enumerate(graph.outputs.items()):
            handed_on = graph in bodies and inputs[at] is value
            if not handed_on and value.size == 0 and value.dtype != "string":
                # The Python API cannot return an empty tensor that was computed ahead of the call. Casts never are.
                graph.outputs[name] = ops.emit("tfl.CAST", [value], value.dtype, value.shape)
            elif graph not in roots and value.dtype != "string" and _known_ahead(value):
                # A branch's result must be computed during the call, or the runtime frees its caller's memory.
                graph.outputs[name] = ops.emit("tfl.CAST", [value], value.dtype, value.inferred_shape)
            elif not handed_on and (value in taken or constants.is_constant(value)):
                graph.outputs[name] = ops.emit(
                    "tfl.RESHAPE", [value, shape_of(value)], value.dtype, value.inferred_shape
                )
            taken.add(value)


def _known_ahead(value: Value) -> bool:
    """Whether it follows from constants and shapes alone, which the runtime computes while it allocates."""
    known: set[Node] = set()
    for node in in_order([value.node]):
        if node.op in ("tfl.SHAPE", "Shape") or (
            node.op != "Placeholder" and all(x.node in known for x in node.inputs)
        ):
            known.add(node)
    return value.node in known


REWRITES = [*functions.REWRITES, loop, branch]
