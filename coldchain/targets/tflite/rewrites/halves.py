"""Equal forms that do not overflow float16, which is what a phone's GPU computes in."""

from functools import cache

import numpy as np

from coldchain.graph import constants, ops, rewriting
from coldchain.graph.ir import Model, Node, Value, in_order
from coldchain.graph.ops import elementwise, mul, rebuilt
from coldchain.targets.tflite.rewrites import at_run_time, builtin

MASK = -(2.0**14)  # a few can be added up, and any score that is usable in float16 still beats it
ABSORBING = -1e8  # in float32, a score that is added to this is lost
REARRANGING = ("BroadcastTo", "Reshape", "Slice", "StridedSlice", "Tile", "Transpose", "GatherV2", "ExpandDims")
LINEAR = ("AddV2", "Maximum", "Mean", "Relu", "Reshape", "Sub", "Sum")
DEEPEST = 10
LARGEST_SQUARED = 2.0  # so a sum of 16,000 squares fits


def prevent_overflow(model: Model) -> None:
    for graph in model.entries.values():
        rewriting.sweep(graph, [_milder_masks(), norm_of_scaled])  # once, as the new forms hold the same ops


def _milder_masks() -> rewriting.Rewrite:
    @cache
    def mild(x: Value, depth: int = DEEPEST) -> tuple[Value, float]:
        """The value with MASK in place of any finite mask below it, and the lowest that was replaced."""
        if x.dtype != "float32" or not depth:
            return x, 0
        if constants.is_constant(x):
            array = constants.evaluate(x)
            huge = np.isfinite(array) & (array < MASK)
            return (ops.const(np.where(huge, MASK, array), "float32"), array[huge].min()) if huge.any() else (x, 0)
        is_mask_times = x.op == "Mul" and (constants.scalar(x.node.inputs[1]) or 0) < MASK
        if not (is_mask_times or x.op in (*REARRANGING, "AddV2", "SelectV2", "Minimum")):
            return x, 0
        operands, lows = zip(*(mild(operand, depth - 1) for operand in x.node.inputs), strict=True)
        if not min(lows):
            return x, 0
        result = rebuilt(x.node, operands).output
        if x.op == "AddV2" and min(lows) < ABSORBING:  # a row that is masked whole has equal scores, and must stay so
            result = ops.select(elementwise("Greater", operands[lows.index(min(lows))], MASK / 2), result, MASK)
        return result, min(lows)

    @at_run_time("Softmax")
    def milder_masks(node: Node) -> Value | None:
        scores, lowest = mild(node.inputs[0])
        return rebuilt(node, [scores]).output if lowest else None

    return milder_masks


@at_run_time("Sqrt", "Rsqrt")
def norm_of_scaled(node: Node) -> Value | None:
    """sqrt(sum(x²) + e) = sqrt(sum((x s)²) + e s²) / s, where s brings each row's largest number down to 2."""
    radicand = node.inputs[0]
    if radicand.dtype != "float32" or radicand.size is None or not (found := _sum_of_squares(radicand, DEEPEST)):
        return None
    steps = [each for each in in_order([radicand.node]) if each in found]
    squared = [each.inputs[0] for each in steps if _is_square(each)]
    x = max(squared, key=lambda each: each.size or 0, default=radicand)
    reduction = next((each for each in steps if each.op in ("Mean", "Sum") and each.inputs[0].shape == x.shape), None)
    axes = reduction and constants.integers(reduction.inputs[1])
    sizes = {each.output.size for each in steps}
    if not reduction or not axes or not sizes <= {x.size, radicand.size} or reduction.output.size != radicand.size:
        return None
    if any(each.output.shape != x.shape for each in steps if each.output.size != radicand.size):
        return None
    rows = ops.reduce("Max", x, axes, keep_dims=True).shape
    largest = ops.emit("tfl.REDUCE_MAX", [builtin("tfl.ABS", x), ops.vector(axes)], "float32", rows, keepDims=True)
    factor = ops.div(LARGEST_SQUARED, builtin("tfl.MAXIMUM", LARGEST_SQUARED, largest))

    def shaped_for(value: Value) -> Value:
        return factor if value.size != radicand.size else ops.reshape(factor, ops.sizes(value))

    scaled: dict[Value, Value] = {}
    for step in steps:
        own, operands = shaped_for(step.output), [scaled.get(each, each) for each in step.inputs]
        if _is_square(step):
            root = mul(ops.sub(*step.inputs) if step.op == "SquaredDifference" else step.inputs[0], own)
            scaled[step.output] = elementwise("Square", root)
            continue
        if step.op in ("AddV2", "Maximum", "Sub"):
            operands = [mul(mul(own, each), own) if constants.scalar(each) else each for each in operands]
        scaled[step.output] = rebuilt(step, operands).output
    result = elementwise(node.op, scaled[radicand])
    return (mul if node.op == "Rsqrt" else ops.div)(result, shaped_for(radicand))


def _is_square(node: Node) -> bool:
    return node.op in ("Square", "SquaredDifference") or (node.op == "Mul" and node.inputs[0] is node.inputs[1])


def _sum_of_squares(x: Value, depth: int) -> set[Node] | None:
    """The nodes that make it from squares and numbers, if nothing else goes into it."""
    if constants.scalar(x) is not None:
        return set()
    if _is_square(x.node):
        return {x.node}
    is_scaling = x.op in ("Mul", "RealDiv") and constants.scalar(x.node.inputs[1]) is not None
    if not depth or not (x.op in LINEAR or is_scaling):
        return None
    parts = [_sum_of_squares(each, depth - 1) for each in x.node.inputs if each.dtype == "float32"]
    return None if None in parts else {x.node}.union(*filter(None, parts))
