"""Turn a model's variables into constants, with TensorFlow's own freezer."""

import uuid
from collections import defaultdict
from typing import Any

import numpy as np
import tensorflow as tf

from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.tensorflow import to_tensorflow
from coldchain.tensorflow.private import convert_variables_to_constants_v2

CALL = "StatefulPartitionedCall"


def freeze(model: Model) -> None:
    for graph in model.entries.values():
        if groups := _alike_variables(graph):
            frozen = convert_variables_to_constants_v2(as_function(graph), lower_control_flow=False)
            for group, tensor in zip(groups, frozen.outputs, strict=False):
                for node, value in zip(group, tf.get_static_value(tensor), strict=True):
                    node.op, node.attrs = "Const", {"value": np.asarray(value)}


def as_function(graph: Graph) -> Any:
    """The graph as a TensorFlow function. It reads the small weights from variables, and returns these first.

    The freezer takes a millisecond for each node that it inlines and five for each variable. So the graph is one
    call, and the weights of one type and shape share a variable.
    """
    groups = _alike_variables(graph)
    arrays = [np.stack([node.attrs["value"] for node in group]) for group in groups]
    slots = [ops.placeholder(array.dtype.name, array.shape) for array in arrays]
    inputs = {name: ops.placeholder(value.dtype, value.inferred_shape) for name, value in graph.inputs.items()}
    arguments = [*graph.inputs.values(), *(node.output for group in groups for node in group)]
    body = Graph({str(at): value for at, value in enumerate(arguments)}, graph.outputs, graph.effects)
    operands = [*inputs.values(), *(part for slot in slots for part in _unstacked(slot))]
    call = Node(CALL, operands, [(value.dtype, None) for value in graph.outputs.values()], {"f": body})

    # The freezer alters loops and branches, and TensorFlow refuses two bodies under one name for as long as it runs.
    writer = to_tensorflow.GraphDefWriter(function_prefix=f"frozen_{uuid.uuid4().hex}")
    exported = writer.add(Graph(inputs, dict(zip(graph.outputs, call.outputs, strict=True))))
    for function in exported.graph_def.library.function:
        function.attr["_noinline"].b = True
    variables = [tf.Variable(array, trainable=False) for array in arrays]

    def run(*given: Any) -> Any:
        reads = [variable.read_value() for variable in variables]
        feeds = dict(zip([*exported.inputs.values(), *map(writer.tensor, slots)], [*given, *reads], strict=True))
        return *reads, *tf.graph_util.import_graph_def(exported.graph_def, feeds, [*exported.outputs.values()], name="")

    wrapped = tf.compat.v1.wrap_function(run, [tf.TensorSpec(x.inferred_shape, x.dtype) for x in inputs.values()])
    wrapped.owned_variables = variables  # a function only holds weak references
    return wrapped


def _alike_variables(graph: Graph) -> list[list[Node]]:
    groups: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes():
        if node.op == "Variable":
            groups[node.output.dtype, node.output.shape].append(node)
    return list(groups.values())


def _unstacked(stack: Value) -> list[Value]:
    return Node("Unpack", [stack], [(stack.dtype, stack.shape[1:])] * (stack.shape[0] or 0)).outputs
