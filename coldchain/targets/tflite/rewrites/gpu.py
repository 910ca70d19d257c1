"""Forms that the GPU delegate takes. Those in `FREE` cost the CPU nothing, so every static model gets them."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from coldchain.graph import constants, ops, shapes
from coldchain.graph.decompositions.elementwise import polynomial
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewrites import layout, ranks
from coldchain.graph.rewriting import Replacement, Rewrite, sparing_constants
from coldchain.graph.table import BROADCASTING, EVALUATORS
from coldchain.targets.tflite.rewrites import at_run_time, builtin

MAX_RANK = 4
# 2π as a sum. The first two parts have so few bits that their multiples up to 2^16 are exact.
TURN = (6.28125, 127 / 2**16, math.tau - 6.28125 - 127 / 2**16)
# The Taylor series of sin(πx) / x and cos(πx) in x², whose next terms are under 1e-7 for |x| <= 1.
WAVES = {
    op: [(-1) ** n * math.pi ** (2 * n + odd) / math.factorial(2 * n + odd) for n in range(10 - odd)]
    for op, odd in (("Cos", 0), ("Sin", 1))
}
MIRRORED = {"Less": "Greater", "LessEqual": "GreaterEqual", "Greater": "Less", "GreaterEqual": "LessEqual"}
COMPUTED: dict[str, Callable[..., Any]] = {
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Floor": np.floor,
    "Pow": np.power,
    "Tile": np.tile,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Range": np.arange,
}
MOST_SELECTED = 2**22  # numbers


@at_run_time(*ranks.LOWERERS)
def lower_rank_for_free(node: Node) -> Replacement:
    """Where the same one op does the work between reshapes, and so no number is moved twice."""
    if node.op == "Slice" and node.inputs[0].op == "Placeholder":
        return None  # LiteRT copies an input to reshape it: all of a cache, to read one layer's part
    results = lower_rank.apply(node)
    pending, working = [results] if isinstance(results, Value) else list(results or ()), set()
    while pending:
        if (value := pending.pop()) not in node.inputs and not constants.is_constant(value):
            working |= set() if value.op == "Reshape" else {value.node}
            pending += value.node.inputs
    return results if len(working) <= 1 else None


@at_run_time(*ranks.LOWERERS)
def lower_rank(node: Node) -> Replacement:
    values = [*node.inputs, *node.outputs]
    is_high = all(value.size for value in values) and max(value.rank for value in values) > MAX_RANK
    return ranks.LOWERERS[node.op](node, MAX_RANK) if is_high else None


@at_run_time("PadV2")
def pad_with_zeros(node: Node) -> Value | None:
    """XNNPACK and NPUs have only this kind."""
    fill = constants.scalar(node.inputs[2])
    return rebuilt(node, node.inputs[:2], op="Pad").output if fill == 0 and math.copysign(1, fill) > 0 else None


@at_run_time(*EVALUATORS, *COMPUTED)
def store_what_never_varies(node: Node) -> Value | None:
    """Every op needs an operand that varies, so masks and tables of positions are stored, though that takes bytes."""
    if not node.inputs or any(map(_varies, node.inputs)) or node.output.size is None or node.attrs.get("batch_dims"):
        return None
    arrays = [constants.evaluate(x) for x in node.inputs]
    with np.errstate(all="ignore"):
        array = COMPUTED[node.op](*arrays) if node.op in COMPUTED else EVALUATORS[node.op](node, *arrays)
    return ops.const(array, node.output.dtype, node.name)


@at_run_time(*BROADCASTING)
def plain_broadcasts(node: Node) -> Value | None:
    """The delegate lays out constants of a low rank in another way than what they meet, never stretches an operand
    to fit a constant, and does not broadcast the branches of a select."""
    if not (shape := node.output.fixed_shape):
        return None
    is_fill = [x.size == 1 and constants.is_constant(x) for x in node.inputs]
    tensors = [x for x in node.inputs if constants.is_constant(x) and x.size != 1]
    if len(shape) < MAX_RANK and any(len(shape) == 1 or x.size != x.shape[-1] for x in tensors):
        lifted = [x if fill else ops.with_rank(x, MAX_RANK) for x, fill in zip(node.inputs, is_fill, strict=True)]
        return ops.reshape(rebuilt(node, lifted, (1, 1, 1, *shape)[-MAX_RANK:]).output, shape)
    operands = [
        x if fill or (constants.is_constant(x) and x.shape == shape[-1:]) else ops.with_rank(x, len(shape))
        for x, fill in zip(node.inputs, is_fill, strict=True)
    ]
    if node.op == "SelectV2":
        operands[1:] = [ops.reshape(x, []) if is_fill[at] else _tiled(x, shape) for at, x in enumerate(operands) if at]
    if any(map(constants.is_constant, operands)) and len(varying := [*filter(_varies, operands)]) == 1:
        operands = [_tiled(x, shape) if x in varying else x for x in operands]
    return None if operands == node.inputs else rebuilt(node, operands, shape).output


def _varies(x: Value) -> bool:
    return not constants.is_constant(x)


@at_run_time(*MIRRORED)
def compare_to_constant(node: Node) -> Value | None:
    """c < x = x > c. The delegate takes a constant tensor for the second operand, wherever it stands."""
    first, second = node.inputs
    return (
        rebuilt(node, [second, first], op=MIRRORED[node.op]).output if _varies(second) and not _varies(first) else None
    )


@at_run_time("Equal", "NotEqual", "Sub", "Maximum", "Minimum", "RealDiv")
def distinct_operands(node: Node) -> Value | None:
    x, other = node.inputs
    return rebuilt(node, [x, builtin("tfl.MUL", x, 1)]).output if x is other and x.dtype != "bool" else None


@at_run_time("BroadcastTo", "Fill")
def broadcast_by_tiling(node: Node) -> Value | None:
    shape = node.output.fixed_shape
    return None if shape is None else _tiled(node.inputs[node.op == "Fill"], shape)


def _tiled(x: Value, shape: tuple[int, ...]) -> Value:
    if constants.is_constant(x) and x.shape != shape:
        return ops.const(np.broadcast_to(constants.evaluate(x), shape).copy(), name=constants.label(x))
    x = ops.with_rank(x, len(shape))
    times = [size // (own or 1) for size, own in zip(shape, x.shape, strict=True)]
    if x.shape == shape or x.rank > MAX_RANK:
        return ops.broadcast_to(x, shape)
    if x.dtype == "bool":
        return ops.elementwise("Greater", _tiled(ops.cast(x, "float32"), shape), 0)
    return ops.emit("Tile", [x, ops.vector(times)], x.dtype, shape)


@at_run_time("Pad", "PadV2", "MirrorPad")
def pad_an_image(node: Node) -> Value | None:
    x, widths, shape = node.inputs[0], constants.literal(node.inputs[1]), node.output.fixed_shape
    if x.rank >= MAX_RANK or widths is None or shape is None:
        return None
    more = MAX_RANK - x.rank
    operands = [ops.with_rank(x, MAX_RANK), ops.const([[0, 0]] * more + widths.tolist(), "int32"), *node.inputs[2:]]
    return ops.reshape(rebuilt(node, operands, (*[1] * more, *shape)).output, shape)


@at_run_time("tfl.AVERAGE_POOL_2D", "tfl.MAX_POOL_2D")
def keep_padding_from_pool(node: Node) -> Value | None:
    """The delegate would merge the two, and then leave the zeros out of each window."""
    x = node.inputs[0]
    is_harmless = x.op != "tfl.PAD" or (node.op == "tfl.MAX_POOL_2D" and x.node.inputs[0].op == "tfl.RELU")
    return None if is_harmless else rebuilt(node, [builtin("tfl.MUL", x, 1)]).output


@at_run_time("tfl.CONV_2D")
def stride_before_pointwise(node: Node) -> Value | None:
    """The delegate runs a 1 by 1 convolution with 8-bit weights as a dense layer, whatever its strides."""
    (x, kernel, *bias), strides = node.inputs, [1, node.attrs["strideH"], node.attrs["strideW"], 1]
    if kernel.shape[1:3] != (1, 1) or max(strides) == 1 or x.fixed_shape is None:
        return None
    bounds = map(ops.vector, ([0] * 4, x.fixed_shape, strides))
    picked = ops.emit("tfl.STRIDED_SLICE", [x, *bounds], x.dtype, (*node.output.shape[:3], x.shape[3]))
    return rebuilt(node, [picked, kernel, *bias], strideH=1, strideW=1).output


@at_run_time("Softmax", "LogSoftmax")
def softmax_of_rows(node: Node) -> Value | None:
    x = node.inputs[0]
    if node.op == "Softmax":
        return ops.reshape(ops.apply("Softmax", ops.with_rank(x, 2)), [-1]) if x.rank == 1 else None
    shifted = ops.sub(x, ops.reduce("Max", x, [x.rank - 1], keep_dims=True))
    total = ops.reduce("Sum", builtin("tfl.EXP", shifted), [x.rank - 1], keep_dims=True)
    return ops.sub(shifted, ops.elementwise("Log", total))


@at_run_time("MatMul")
def weights_on_the_right(node: Node) -> Value | None:
    """c x = (xᵀ cᵀ)ᵀ"""
    (a, b), (flip_a, flip_b) = node.inputs, shapes.flips(node.attrs)
    return ops.flipped(ops.matmul(b, a, not flip_b, not flip_a)) if _varies(b) and not _varies(a) else None


@at_run_time("ArgMin")
def least_as_greatest(node: Node) -> Value | None:
    x, axis = node.inputs
    if x.dtype not in ("float32", "int32"):
        return None
    return rebuilt(node, [ops.sub(0 if x.dtype == "float32" else -1, x), axis], op="ArgMax").output


@at_run_time("Cumsum")
def count_in_floats(node: Node) -> Value | None:
    """Of truth values, as in positions from a mask. That is exact up to 2^24, and up to 2,048 in float16."""
    x, axis = node.inputs
    if x.dtype != "int32" or x.op not in ("Cast", "tfl.CAST") or x.node.inputs[0].dtype != "bool":
        return None
    counts = ops.emit("Cumsum", [ops.cast(x.node.inputs[0], "float32"), axis], "float32", x.shape, **node.attrs)
    return ops.cast(counts, "int32")


@at_run_time("Cumsum")
def accumulate_in_an_image(node: Node) -> Value | None:
    """At a lower rank, the delegate sums along another axis."""
    x, axis = node.inputs[0], constants.integers(node.inputs[1])
    if x.rank >= MAX_RANK or not axis or x.fixed_shape is None:
        return None
    image = ops.with_rank(x, MAX_RANK)
    sums = rebuilt(node, [image, ops.scalar(axis[0] % x.rank + MAX_RANK - x.rank)], image.shape).output
    return ops.reshape(sums, x.fixed_shape)


@at_run_time("GatherV2")
def gather_along_a_row(node: Node) -> Value | None:
    """Indices have to be one vector, and the delegate fails on constant ones."""
    (x, indices, axis), batch = node.inputs, node.attrs.get("batch_dims", 0)
    if x.fixed_shape is None or node.output.fixed_shape is None or not (axes := constants.integers(axis)):
        return None
    sizes, at = x.fixed_shape, axes[0] % x.rank
    before, length, after = math.prod(sizes[:at]), sizes[at], math.prod(sizes[at + 1 :])
    if batch and batch == at:
        starts = np.arange(before, dtype=indices.dtype)[:, None] * length
        indices, before, length = ops.add(ops.reshape(indices, [before, -1]), starts), 1, before * length
    elif constants.is_constant(indices) and x.dtype == "float32" and not batch:
        never = ops.elementwise("Greater", ops.slice_(ops.reshape(x, [1, -1]), [0, 0], [1, 1]), math.inf)
        indices = ops.add(ops.cast(never, "int32"), ops.reshape(ops.cast(indices, "int32"), [1, -1]))
    elif batch or indices.rank == 1:
        return None
    if before == 1 and after > 1:  # as a table
        rows = ops.gather(ops.reshape(x, [length, after]), ops.reshape(ops.cast(indices, "int32"), [-1]))
        return ops.reshape(rows, node.output.fixed_shape)
    taken = ops.gather(ops.reshape(x, [1, before, length, after]), ops.reshape(ops.cast(indices, "int32"), [-1]), 2)
    return ops.reshape(taken, node.output.fixed_shape)


@at_run_time("ScatterNd")
def scatter_by_selects(node: Node) -> Value | None:
    """Each update is selected where the row's number is its index, and those are summed."""
    (indices, updates, _), shape = node.inputs, node.output.fixed_shape
    if shape is None or not indices.size or not (depth := indices.shape[-1]) or updates.dtype == "bool":
        return None
    count, rows = indices.size // depth, math.prod(shape[:depth])
    if count * math.prod(shape) > max(MOST_SELECTED, math.prod(shape)):
        return None
    steps = np.array([math.prod(shape[axis + 1 : depth]) for axis in range(depth)], np.int32)
    ids = ops.mul(ops.reshape(ops.cast(indices, "int32"), [1, count, 1, depth]), steps)
    parts = [ops.slice_(ids, [0, 0, 0, axis], [1, count, 1, 1]) for axis in range(depth)]
    hits = ops.elementwise("Equal", reduce(ops.add, parts), np.arange(rows, dtype=np.int32).reshape(1, 1, rows, 1))
    selected = ops.select(hits, ops.reshape(updates, [1, count, 1, -1]), 0)
    return ops.reshape(ops.reduce("Sum", selected, [1]) if count > 1 else selected, shape)


@at_run_time("Sin", "Cos")
def wave_as_polynomial(node: Node) -> Value | None:
    """A GPU's own need only be right to 5e-4, and only within a turn. This is right up to angles of 400,000."""
    x = node.inputs[0]
    if x.dtype != "float32":
        return None
    turns = ops.elementwise("Floor", ops.add(ops.mul(x, 1 / math.tau), 0.5))
    for part in TURN:
        x = ops.sub(x, ops.mul(turns, part))
    x = ops.mul(x, 1 / math.pi)  # which keeps every coefficient in float16's range
    total = polynomial(ops.mul(x, x), WAVES[node.op])
    return ops.mul(total, x) if node.op == "Sin" else total


FREE: list[Rewrite] = [
    lower_rank_for_free,
    pad_with_zeros,
    *sparing_constants([layout.as_reshape, layout.merge_reshapes]),
]
NEEDED: list[Rewrite] = [
    store_what_never_varies,
    plain_broadcasts,
    weights_on_the_right,
    compare_to_constant,
    distinct_operands,
    broadcast_by_tiling,
    pad_an_image,
    keep_padding_from_pool,
    stride_before_pointwise,
    softmax_of_rows,
    least_as_greatest,
    count_in_floats,
    accumulate_in_an_image,
    gather_along_a_row,
    scatter_by_selects,
    wave_as_polynomial,
]
