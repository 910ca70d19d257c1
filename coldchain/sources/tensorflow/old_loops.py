"""TensorFlow 1 loops, as `While` ops. TensorFlow 2's freezer leaves such loops too, unless it is told not to.

Each variable goes Enter -> Merge -> Switch, and from there to an Exit, or through the body and NextIteration back to
its Merge. What a loop only reads has an Enter alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from coldchain.graph.ir import Graph
from coldchain.graph.table import LOOPS
from coldchain.tensorflow import attributes
from coldchain.tensorflow.from_tensorflow import in_order


def as_functions(graph_def: Any, graph: Any) -> Any:
    """A copy. `graph` is the same, imported, and gives the shape that each variable starts with."""
    frames: dict[bytes, list[str]] = defaultdict(list)
    for node_def in (node_def for node_def in graph_def.node if node_def.op == "Enter"):
        frames[node_def.attr["frame_name"].s].append(node_def.name)
    if not frames:
        return graph_def
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(graph_def)
    pending = list(frames.values())
    while (done := next((names for names in pending if _replace(copy, graph, names)), None)) is not None:
        pending.remove(done)
    return copy


def open_changing_sizes(graph: Graph) -> bool:
    """Whether any loop's body changes a size that the loop was taken to keep. Such a size is now dynamic."""
    changed = False
    for loop in (node for node in graph.all_nodes() if node.op in LOOPS):
        for value, after in zip(loop.outputs, loop.attrs["body"].outputs.values(), strict=True):
            if value.inferred_shape and after.inferred_shape and value.rank == after.rank:
                shape = tuple(
                    old if new in (old, None) else None for old, new in zip(value.shape, after.shape, strict=True)
                )
                changed, value.inferred_shape = changed or shape != value.shape, shape
    return changed


def _replace(graph_def: Any, graph: Any, names: Sequence[str]) -> bool:
    """Not while there is another loop within this one, nor if it has some other form."""
    node_defs = {node_def.name: node_def for node_def in graph_def.node}
    enters = [graph.get_operation_by_name(name) for name in names]
    merges = {
        enter: merge for enter in enters for merge in _readers(enter, "Merge") if not enter.get_attr("is_constant")
    }
    switches = {
        enter: switch
        for enter, merge in merges.items()
        for switch in _readers(merge, "Switch")
        if switch.inputs[1].op.type == "LoopCond"
    }
    if not switches or len(switches) != len(merges):
        return False
    arguments = {
        op.name: at for at, enter in enumerate(enters) for op in (enter, merges.get(enter), switches.get(enter)) if op
    }
    steps = {enter: next(x.op for x in merge.inputs if x.op is not enter) for enter, merge in merges.items()}
    results = [node_defs[steps[enter].name].input[0] if enter in steps else enter.name for enter in enters]
    test = next(iter(switches.values())).inputs[1].op
    dtypes = [enter.outputs[0].dtype.as_datatype_enum for enter in enters]
    cond = _function(
        f"{test.name}/cond", node_defs, arguments, dtypes, [(node_defs[test.name].input[0], tf.bool.as_datatype_enum)]
    )
    body = _function(f"{test.name}/body", node_defs, arguments, dtypes, zip(results, dtypes, strict=True))
    if any(node_def.op == "Exit" for function in (cond, body) for node_def in function.node_def):
        return False

    graph_def.library.function.extend([cond, body])
    loop = graph_def.node.add(name=f"{test.name}/While", op="While", input=[node_defs[name].input[0] for name in names])
    loop.attr["T"].list.type.extend(dtypes)
    loop.attr["output_shapes"].list.shape.extend(enter.inputs[0].shape.as_proto() for enter in enters)
    loop.attr["cond"].func.name, loop.attr["body"].func.name = cond.signature.name, body.signature.name
    for enter, switch in switches.items():
        for end in _readers(switch, "Exit"):
            node_defs[end.name].op = "Identity"
            node_defs[end.name].input[:] = [f"{loop.name}:{arguments[enter.name]}"]
    return True


def _readers(op: Any, kind: str) -> list[Any]:
    return [reader for reader in op.outputs[0].consumers() if reader.type == kind]


def _function(
    name: str,
    node_defs: dict[str, Any],
    arguments: dict[str, int],
    dtypes: Sequence[int],
    results: Iterable[tuple[str, int]],
) -> Any:
    """`arguments` are the nodes that stand for each argument."""

    def spelt(tensor: str) -> str:
        node, _, index = tensor.partition(":")
        if node in arguments:
            return f"argument_{arguments[node]}"
        return tensor if tensor.startswith("^") else attributes.result_names(node_defs[node])[int(index or 0)]

    function = tf.compat.v1.GraphDef().library.function.add(signature={"name": name})
    for at, dtype in enumerate(dtypes):
        function.signature.input_arg.add(name=f"argument_{at}", type=dtype)
    returned = []
    for at, (tensor, dtype) in enumerate(results):
        function.signature.output_arg.add(name=f"result_{at}", type=dtype)
        function.ret[f"result_{at}"] = spelt(tensor)
        returned.append(tensor)
    for node_def in in_order(node_defs, [f"{node}:{index}" for node in arguments for index in (0, 1)], returned):
        inputs = [spelt(tensor) for tensor in node_def.input if not (tensor[0] == "^" and tensor[1:] in arguments)]
        function.node_def.add(name=node_def.name, op=node_def.op, input=inputs, attr=dict(node_def.attr))
    return function
