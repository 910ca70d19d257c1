"""Ops that only TensorFlow sources bring, in terms of others."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.rewrites import at_run_time, iota


@at_run_time("DenseBincount")
def count_by_comparing(node: Node) -> Value | None:
    """counts[..., bin] = the sum over x's last axis of (x == bin), each term times its weight."""
    x, size, weights = node.inputs
    if weights.size != 0 and weights.shape != x.shape:
        return None
    column = [*ops.sizes(x), 1]
    bins = iota(node.output.shape[-1] or ops.cast(size, "int32"))
    hits = ops.elementwise("Equal", ops.reshape(x, column), ops.cast(bins, x.dtype))
    if node.attrs.get("binary_output"):
        return ops.cast(ops.reduce("Any", hits, [x.rank - 1]), node.output.dtype)
    terms = (
        ops.cast(hits, node.output.dtype) if weights.size == 0 else ops.select(hits, ops.reshape(weights, column), 0)
    )
    return ops.reduce("Sum", terms, [x.rank - 1])


@at_run_time("MatrixBandPart")
def band_by_selecting(node: Node) -> Value:
    """Keep where row - column <= lower and column - row <= upper. A negative bound is none."""
    x, *bounds = node.inputs
    rows, columns = map(iota, ops.sizes(x)[-2:])
    below = ops.sub(ops.reshape(rows, [-1, 1]), columns)
    lower, upper = (
        ops.elementwise("LogicalOr", ops.elementwise("Less", bound, 0), ops.elementwise("LessEqual", distance, bound))
        for distance, bound in zip((below, ops.sub(0, below)), (ops.cast(x, "int32") for x in bounds), strict=True)
    )
    return ops.select(ops.elementwise("LogicalAnd", lower, upper), x, 0)


@at_run_time("NonMaxSuppressionV3")
def suppress_and_trim(node: Node) -> Value:
    """LiteRT's kernel pads the indices, and says how many are real."""
    types = [("int32", ops.shape_from(constants.integers(node.inputs[2]) or [-1])), ("int32", ())]
    indices, count = Node("NON_MAX_SUPPRESSION_V4", node.inputs, types).outputs
    return ops.slice_(indices, [0], [count])


@at_run_time("RFFT")
def fft_of_one_row(node: Node) -> Replacement:
    """LiteRT has only the transform of a plane, and only at powers of two."""
    x, (length,) = node.inputs[0], constants.integers(node.inputs[1]) or [0]
    if length.bit_count() != 1:
        return None
    *outer, last = ops.sizes(x)
    operands = [ops.reshape(x, [*outer, 1, last]), ops.vector([1, length])]
    spectrum = ops.emit("RFFT2D", operands, node.output.dtype, (*x.shape[:-1], 1, length // 2 + 1))
    return ops.reshape(spectrum, [*outer, length // 2 + 1])


REWRITES = [count_by_comparing, band_by_selecting, suppress_and_trim, fft_of_one_row]
