"""Activations that must not be rounded by a range, found from the graph: examples need not show the danger."""

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Graph, Node, Value
from coldchain.quantization.rounding import SENTINEL
from coldchain.targets.tflite.builtins import MOVING, spelt

# These ops hand a mask's huge numbers on. Any other ends them, as softmax and comparisons do, or is spoiled anyway.
CARRYING = {
    *MOVING,
    *spelt("ADD SUB MUL NEG SELECT_V2 PADV2 CONCATENATION PACK FILL BROADCAST_TO TILE"),
    *spelt("GATHER GATHER_ND MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN LOG_SOFTMAX SUM MEAN"),
    *spelt("CAST SPLIT SPLIT_V UNPACK REVERSE_V2 DYNAMIC_UPDATE_SLICE WHILE IF"),
}


def masks(graph: Graph) -> set[Value]:
    """The values that may hold a sentinel, as a padding mask does only when there is padding."""
    found: set[Value] = set()
    for node in constants.split(graph)[0]:
        pool_of_padding = node.op == "tfl.MAX_POOL_2D" and node.inputs[0].op == "tfl.PADV2"
        if node.op in CARRYING and not pool_of_padding and (found.intersection(node.inputs) or _adds_sentinel(node)):
            found.update(value for value in node.outputs if value.dtype == "float32")
    return found


def averages(graph: Graph) -> set[Value]:
    """Averages over a number of positions that a mask or a dynamic axis decides: fewer positions widen their range."""
    found: set[Value] = set()
    for node in constants.split(graph)[0]:
        handed_on = node.op in (*MOVING, "tfl.BATCH_MATMUL") and found.intersection(node.inputs)
        if node.op == "tfl.SOFTMAX" or handed_on or (node.op == "tfl.MEAN" and _over_dynamic_axis(node)):
            found.add(node.output)
    return found


def _over_dynamic_axis(node: Node) -> bool:
    shape, axes = node.inputs[0].inferred_shape, constants.integers(node.inputs[1])
    return shape is None or axes is None or any(shape[axis] is None for axis in axes)


def _adds_sentinel(node: Node) -> bool:
    """A huge bound is not one, and neither is the NaN that JAX gives for an index out of range."""
    if node.op in ("tfl.MAXIMUM", "tfl.MINIMUM"):
        return False
    arrays = (constants.evaluate(x) for x in node.inputs if x.dtype == "float32" and constants.is_constant(x))
    return any(
        np.fmax.reduce(array, None, initial=0) >= SENTINEL or np.fmin.reduce(array, None, initial=0) <= -SENTINEL
        for array in arrays
    )
