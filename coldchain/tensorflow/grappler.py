"""TensorFlow's graph optimizer, held to the passes that cannot change an answer."""

from dataclasses import replace

from coldchain.graph import ops, verifying
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.table import BROADCASTING
from coldchain.tensorflow import from_tensorflow, private, to_tensorflow

# Not "arithmetic": it drops a ReLU or tanh in front of argmax, which moves the index where values tie.
# Not "remap" or "layout": their fused ops are for TensorFlow's own kernels.
PASSES = ("pruning", "constfold", "common_subgraph_elimination", "dependency")

# Constant folding also takes x * 0 for 0, regroups sums and products, and expands broadcasts.
# It cannot see through a stateful op, so one stands between such an op and its constant while it runs.
SHIELD = "Print"
SHIELDED = (*BROADCASTING, "MatMul", "BatchMatMulV2", "Conv2D", "BroadcastTo", "Tile", "Fill")
LARGEST_EXPANDED = 64


def run(model: Model) -> None:
    model.entries = {name: _optimized(graph) for name, graph in model.entries.items()}
    verifying.after("grappler", model)
    for node in model.all_nodes():  # not a rewrite, which would pass over one that has a control dependency
        if node.op == SHIELD and node.attrs["message"] == __name__:
            node.op, node.attrs = "Identity", {}


def _optimized(graph: Graph) -> Graph:
    for each in graph.graphs():
        _shield(each)
    exported = to_tensorflow.export(graph)
    meta_graph = private.meta_graph_pb2.MetaGraphDef(graph_def=exported.graph_def)
    ends = [*exported.inputs.values(), *exported.outputs.values()]
    meta_graph.collection_def["train_op"].node_list.value.extend(
        [*(end.split(":")[0] for end in ends), *exported.effects]
    )
    config = private.config_pb2.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers.extend(PASSES)
    options.min_graph_nodes = -1
    options.meta_optimizer_iterations = options.ONE
    with private.Graph().as_default():
        result = from_tensorflow.read(
            replace(exported, graph_def=private.tf_optimizer.OptimizeGraph(config, meta_graph))
        )
    for name, before in graph.outputs.items():
        if before.fixed_shape and result.outputs[name].fixed_shape is None:  # such as a pad up to a fixed length
            result.outputs[name] = ops.reshape(result.outputs[name], before.fixed_shape)
    return result


def _shield(graph: Graph) -> None:
    foldable: set[Node] = set()
    shields: dict[Value, Value] = {}
    for node in graph.nodes():
        known = [operand.node in foldable for operand in node.inputs]
        grows = (
            (node.output.size or 0) > max([LARGEST_EXPANDED, *(x.size or 0 for x in node.inputs)])
            if node.outputs
            else False
        )
        if node.op == "Const" or (known and all(known) and not (grows and node.op in SHIELDED)):
            foldable.add(node)
        elif node.op in SHIELDED:
            for position, x in enumerate(node.inputs):
                is_data = position == (node.op == "Fill") if all(known) else private.as_dtype(x.dtype).is_floating
                if known[position] and is_data:
                    node.inputs[position] = shields.setdefault(x, _behind_shield(x))


def _behind_shield(x: Value) -> Value:
    return ops.emit(SHIELD, [x], x.dtype, x.inferred_shape, message=__name__)
