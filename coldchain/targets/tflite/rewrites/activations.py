"""Groups of plain ops that LiteRT runs faster in another form."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement, used_once
from coldchain.store.arrays import Array
from coldchain.targets.tflite.rewrites import at_run_time, builtin, instead

erf = np.vectorize(math.erf)

# Expressions in these ops are analytic, so a small one that agrees with GELU on a dense range is GELU.
ANALYTIC: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Erf": erf,
    "Erfc": np.vectorize(math.erfc),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Square": np.square,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
MAX_DEPTH = 10
POINTS = np.concatenate([np.linspace(-6, 6, 40), [-1e4, -50, 50, 1e4]])
GELUS = {
    False: POINTS / 2 * (1 + erf(POINTS / math.sqrt(2))),
    True: POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (POINTS + 0.044715 * POINTS**3))),
}


@at_run_time("Mul", "RealDiv")
def gelu(node: Node) -> Value | None:
    """x (1 + erf(x / √2)) / 2, or its tanh form, however the terms are grouped."""
    for x in _factors(node.output, depth=3) if node.output.dtype == "float32" else ():
        found = _sampled(node.output, {x: POINTS}, MAX_DEPTH)
        for approximate, wanted in GELUS.items():
            if found is not None and np.allclose(found, wanted, rtol=1e-6, atol=1e-6) and x.shape == node.output.shape:
                return builtin("GELU", x, approximate=approximate)
    return None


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

    def bound(limit: float) -> Value:
        operands = [ops.const(limit, "float32") if branch is x else branch for branch in branches]
        return ops.emit("SELECT_V2", [mask, *operands], "float32", ops.broadcast_shape(mask.shape, fills[0].shape))

    bounded = builtin("MAXIMUM", builtin("MINIMUM", x, bound(math.inf)), bound(-math.inf))
    return instead(node, "SOFTMAX", [bounded], beta=1.0)


def _factors(value: Value, depth: int) -> Iterator[Value]:
    for operand in value.node.inputs if depth and value.op in ("Mul", "RealDiv") else ():
        if not constants.is_constant(operand):
            yield operand
            yield from _factors(operand, depth - 1)


def _sampled(value: Value, known: dict[Value, Array], depth: int) -> Array | None:
    """The value at each point, if it is an analytic function of the known values alone."""
    if value not in known:
        if (number := constants.scalar(value)) is not None:
            return np.asarray(number)
        if not depth or value.op not in ANALYTIC:
            return None
        operands = []
        for operand in value.node.inputs:
            operands.append(_sampled(operand, known, depth - 1))
            if operands[-1] is None:
                return None
        with np.errstate(all="ignore"):
            known[value] = ANALYTIC[value.op](*operands)
    return known[value]


REWRITES = [gelu, mask_by_bounds]
