"""Turn a model's variables into constants, with TensorFlow's own freezer."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from coldchain.graph import checks, from_tensorflow, ops, rewriting, to_tensorflow
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.merging import merge_equal_nodes
from coldchain.graph.rewrites import cleanup, layout
from coldchain.graph.to_tensorflow import Exported
from coldchain.store.arrays import Array


def freeze(model: Model) -> None:
    # The freezer takes a millisecond per node, and half of a lowered graph's nodes are repeated or do nothing.
    rewriting.apply(model, [cleanup.drop_identity, layout.merge_reshapes, layout.drop_broadcast])
    merge_equal_nodes(model)
    for name, graph in model.entries.items():
        if any(node.op == "Variable" for node in graph.all_nodes()):
            model.entries[name] = _freeze(graph)
    rewriting.apply(model, [cleanup.drop_identity])


def as_function(graph: Graph) -> tuple[Any, Exported]:
    """A TensorFlow function that reads each small weight from a `tf.Variable`. The graph is used up."""
    weights: dict[Value, Array] = {}

    @rewriting.rewrite("Variable")
    def read_from_outside(node: Node) -> Value:
        slot = ops.placeholder(node.output.dtype, node.output.shape)
        weights[slot] = node.attrs["value"]
        return ops.emit("Identity", [slot], slot.dtype, slot.shape)

    rewriting.apply(graph, [read_from_outside])
    writer = to_tensorflow.GraphDefWriter()
    exported = writer.add(graph)
    variables = {writer.tensor(slot): tf.Variable(array, trainable=False) for slot, array in weights.items()}

    def call(*arguments: Any) -> Any:
        feeds = dict(zip(exported.inputs.values(), arguments, strict=True))
        feeds |= {tensor: variable.read_value() for tensor, variable in variables.items()}
        return tf.graph_util.import_graph_def(exported.graph_def, feeds, list(exported.outputs.values()), name="")

    specs = [tf.TensorSpec(value.inferred_shape, value.dtype) for value in graph.inputs.values()]
    function = tf.compat.v1.wrap_function(call, specs)
    function.owned_variables = variables  # a function only holds weak references
    return function, exported


def _freeze(graph: Graph) -> Graph:
    # The freezer keeps only what outputs need.
    required = {f"check {at}": check for at, check in enumerate(graph.effects) if check.op == "Assert"}
    graph = Graph(graph.inputs, graph.outputs | {name: check.inputs[0] for name, check in required.items()})
    function, exported = as_function(graph)
    # Lowered control flow would turn loops into Switch and Merge nodes, which TFLite cannot take.
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    result = from_tensorflow.read(
        Exported(
            frozen.graph.as_graph_def(),
            dict(zip(graph.inputs, (tensor.name for tensor in frozen.inputs), strict=True)),
            dict(zip(graph.outputs, (tensor.name for tensor in frozen.outputs), strict=True)),
            effects=[],
            labels=exported.labels,
        )
    )
    for name, value in result.inputs.items():
        value.node.name = name
    result.effects = [checks.restated(check, result.outputs.pop(name)) for name, check in required.items()]
    return result
