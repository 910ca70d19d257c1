"""Ops of TensorFlow sources whose kernel in LiteRT has another form."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.rewrites import at_run_time


@at_run_time("NonMaxSuppressionV3")
def suppress_and_trim(node: Node) -> Value:
    """LiteRT's kernel pads the indices, and says how many are real."""
    types = [("int32", ops.shape_from(constants.integers(node.inputs[2]) or [-1])), ("int32", ())]
    indices, count = Node("tfl.NON_MAX_SUPPRESSION_V4", node.inputs, types).outputs
    return ops.slice_(indices, [0], [count])


@at_run_time("RFFT")
def fft_of_one_row(node: Node) -> Replacement:
    """LiteRT has only the transform of a plane, and only at powers of two."""
    x, (length,) = node.inputs[0], constants.integers(node.inputs[1]) or [0]
    if length.bit_count() != 1:
        return None
    *outer, last = ops.sizes(x)
    operands = [ops.reshape(x, [*outer, 1, last]), ops.vector([1, length])]
    spectrum = ops.emit("tfl.RFFT2D", operands, node.output.dtype, (*x.shape[:-1], 1, length // 2 + 1))
    return ops.reshape(spectrum, [*outer, length // 2 + 1])


REWRITES = [suppress_and_trim, fft_of_one_row]
