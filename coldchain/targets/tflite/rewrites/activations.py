"""Groups of plain ops that LiteRT runs faster in another form."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement, used_once
from coldchain.store.arrays import Array
from coldchain.targets.tflite.rewrites import at_run_time, builtin

erf = np.vectorize(math.erf)

# A small expression in these ops that agrees with an activation over a dense range, and far beyond it, is that one.
SAMPLED: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Erf": erf,
    "Erfc": np.vectorize(math.erfc),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Square": np.square,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
MAX_DEPTH = 10
POINTS = np.concatenate([np.linspace(-8, 8, 100), [-1e4, -50, 50, 1e4]])
ACTIVATIONS: list[tuple[str, dict[str, bool], Array]] = [
    ("tfl.GELU", {"approximate": False}, POINTS / 2 * (1 + erf(POINTS / math.sqrt(2)))),
    (
        "tfl.GELU",
        {"approximate": True},
        POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (POINTS + 0.044715 * POINTS**3))),
    ),
    ("tfl.HARD_SWISH", {}, POINTS * np.clip(POINTS + 3, 0, 6) / 6),
]


@at_run_time("Mul", "RealDiv")
def gated_activation(node: Node) -> Value | None:
    """x times a gate, such as (1 + erf(x / √2)) / 2, however the terms are grouped."""
    for x in _factors(node.output, depth=3) if node.output.dtype == "float32" else ():
        found = _sampled(node.output, {x: POINTS}, MAX_DEPTH)
        if found is None or x.shape != node.output.shape:
            continue
        for op, options, wanted in ACTIVATIONS:
            if np.allclose(found, wanted, rtol=1e-6, atol=1e-6):
                return builtin(op, x, **options)
    return None


@at_run_time("SelectV2")
def leaky_relu(node: Node) -> Value | None:
    """select(x >= 0, x, slope * x) = leaky_relu(x)"""
    condition, x, scaled = node.inputs
    if condition.op not in ("Greater", "GreaterEqual") or scaled.op != "Mul" or x.dtype != "float32":
        return None
    (compared, bound), (multiplied, factor) = condition.node.inputs, scaled.node.inputs
    slope = constants.scalar(factor)
    if not (compared is multiplied is x and constants.scalar(bound) == 0 and x.shape == node.output.shape):
        return None
    return builtin("tfl.LEAKY_RELU", x, alpha=slope) if slope and math.isfinite(slope) else None


@at_run_time("Softmax")
def mask_by_bounds(node: Node) -> Replacement:
    """select(mask, x, c) = max(min(x, select(mask, inf, c)), select(mask, -inf, c)).

    XNNPACK has no select. In this form only the mask, which is smaller, is worked on outside it.
    A NaN in x becomes an infinity, which the softmax turns back into NaN.
    """
    masked = node.inputs[0]
    if masked.op != "SelectV2" or masked.dtype != "float32" or not used_once(masked):
        return None
    mask, *branches = masked.node.inputs
    fills = [branch for branch in branches if branch.size == 1 and constants.scalar(branch) is not None]
    if len(fills) != 1 or (mask.size is not None and mask.size == masked.size):
        return None
    (x,) = (branch for branch in branches if branch not in fills)

    upper, lower = _bounds(mask, x is branches[0], constants.scalar(fills[0]))
    bounded = builtin("tfl.MAXIMUM", builtin("tfl.MINIMUM", x, upper), lower)
    return rebuilt(node, [bounded], op="tfl.SOFTMAX", beta=1.0).outputs if bounded.shape == masked.shape else None


@lru_cache(maxsize=8)  # the layers of a transformer share their mask
def _bounds(mask: Value, kept_where_true: bool, fill: float) -> list[Value]:
    pairs = [(limit, fill) if kept_where_true else (fill, limit) for limit in (math.inf, -math.inf)]
    return [
        ops.emit("tfl.SELECT_V2", [mask, *(ops.const(n, "float32") for n in pair)], "float32", mask.shape)
        for pair in pairs
    ]


def _factors(value: Value, depth: int) -> Iterator[Value]:
    for operand in value.node.inputs if depth and value.op in ("Mul", "RealDiv") else ():
        if not constants.is_constant(operand):
            yield operand
            yield from _factors(operand, depth - 1)


def _sampled(value: Value, known: dict[Value, Array], depth: int) -> Array | None:
    """The value at each point, if it depends on the known values alone."""
    if value not in known:
        if (number := constants.scalar(value)) is not None:
            return np.asarray(number)
        if not depth or value.op not in SAMPLED:
            return None
        operands = []
        for operand in value.node.inputs:
            operands.append(_sampled(operand, known, depth - 1))
            if operands[-1] is None:
                return None
        with np.errstate(all="ignore"):
            known[value] = SAMPLED[value.op](*operands)
    return known[value]


REWRITES = [gated_activation, leaky_relu, mask_by_bounds]
