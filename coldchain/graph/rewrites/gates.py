"""Activations of the kind `x * gate(x)`, known by their values, however their terms are grouped."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import rewrite
from coldchain.store.arrays import Array

erf = np.vectorize(math.erf)

CURVES: dict[str, Callable[..., Any]] = {
    "Erf": erf,
    "Erfc": np.vectorize(math.erfc),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
}
SAMPLED: dict[str, Callable[..., Any]] = CURVES | {
    "AddV2": np.add,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Square": np.square,
    "Sub": np.subtract,
}
MAX_DEPTH = 10
SLOPE, CUBIC = math.sqrt(2 / math.pi), 0.044715
# A small expression in those ops that agrees with an activation over a dense range, and far beyond it, is that one.
POINTS = np.concatenate([np.linspace(-8, 8, 100), [-1e4, -50, 50, 1e4]])
ACTIVATIONS = {
    "gelu": POINTS / 2 * (1 + erf(POINTS / math.sqrt(2))),
    "tanh_gelu": POINTS / 2 * (1 + np.tanh(SLOPE * (POINTS + CUBIC * POINTS**3))),
    "hard_swish": POINTS * np.clip(POINTS + 3, 0, 6) / 6,
}


@rewrite("Mul", "RealDiv")
def gelu(node: Node) -> Value | None:
    """In the fewest ops, for runtimes with no kernel for it. Its result is a GELU too, so it is for a single sweep."""
    name, x = recognised(node) or ("", node.output)
    if name == "gelu":
        return ops.mul(x, ops.add(ops.mul(ops.elementwise("Erf", ops.mul(x, math.sqrt(0.5))), 0.5), 0.5))
    if name == "tanh_gelu":  # (1 + tanh(y)) / 2 = sigmoid(2 y), which has vector code in more runtimes
        slope = ops.add(ops.mul(ops.elementwise("Square", x), 2 * SLOPE * CUBIC), 2 * SLOPE)
        return ops.mul(x, ops.elementwise("Sigmoid", ops.mul(x, slope)))
    return None


def recognised(node: Node) -> tuple[str, Value] | None:
    """The activation that ends at this product, and its operand."""
    if node.output.dtype != "float32" or not _has_curve(node.output, depth=5):
        return None
    for x in dict.fromkeys(_factors(node.output, depth=3)):
        found = _sampled(node.output, {x: POINTS}, MAX_DEPTH) if x.shape == node.output.shape else None
        for name, wanted in ACTIVATIONS.items() if found is not None else ():
            if (abs(found - wanted) <= 1e-6 * (1 + abs(wanted))).all():
                return name, x
    return None


def _has_curve(value: Value, depth: int) -> bool:
    if value.op not in SAMPLED or not depth:
        return False
    return value.op in CURVES or any(_has_curve(operand, depth - 1) for operand in value.node.inputs)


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
