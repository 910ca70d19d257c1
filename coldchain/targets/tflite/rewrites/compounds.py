"""Ops of TensorFlow sources whose kernel in LiteRT has another form."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.rewrites import at_run_time


@at_run_time("NonMaxSuppressionV3", "NonMaxSuppressionV4")
def suppress(node: Node) -> Replacement:
    """LiteRT's kernel pads the indices, and says how many are real."""
    types = [("int32", ops.shape_from(constants.integers(node.inputs[2]) or [-1])), ("int32", ())]
    indices, count = Node("tfl.NON_MAX_SUPPRESSION_V4", node.inputs, types).outputs
    indices = indices if node.attrs.get("pad_to_max_output_size") else ops.slice_(indices, [0], [count])
    return [indices, count][: len(node.outputs)]


@at_run_time("Complex")
def complex_from_pairs(node: Node) -> Value:
    """Only a complex output is left by now."""
    pairs = ops.apply("Pack", *node.inputs, axis=node.output.rank)
    return ops.emit("Bitcast", [pairs], node.output.dtype, node.output.shape)


REWRITES = [suppress, complex_from_pairs]
