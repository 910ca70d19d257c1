"""Elementwise functions that TF.js lacks, or that a backend gets wrong or runs slowly."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.families import either_order
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.rewriting import rewrite, used_once
from coldchain.targets.tfjs.rewrites.guards import guard, raw

op = ops.elementwise

# erfc(z) = t exp(-z^2 + P(t)) with t = 1 / (1 + z / 2), within 1.2e-7 of its value for all z >= 0 (Numerical Recipes).
ERFC = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def _erfc(x: Value) -> Value:
    t = ops.div(1.0, ops.add(ops.mul(op("Abs", x), 0.5), 1.0))
    polynomial = ops.const(ERFC[0], "float32")
    for coefficient in ERFC[1:]:
        polynomial = ops.add(ops.mul(polynomial, t), coefficient)
    tail = ops.mul(t, op("Exp", ops.sub(polynomial, op("Square", x))))
    return ops.select(op("Less", x, 0.0), ops.sub(2.0, tail), tail)


def _log1p(x: Value) -> Value:
    """With u = 1 + x as rounded, log1p(x) = log(u) x / (u - 1). TF.js takes log(u), which loses a small x."""
    u = ops.add(x, 1.0)
    is_its_own = op("LogicalOr", op("Equal", u, 1.0), op("Equal", u, math.inf))
    return ops.select(is_its_own, x, ops.mul(op("Log", u), ops.div(x, ops.sub(u, 1.0))))


def _zero_where_zero(x: Value, otherwise: Value) -> Value:
    return ops.select(op("Equal", x, 0.0), 0.0, otherwise)


def _truncated_remainder(a: Value, b: Value) -> Value:
    return ops.mul(op("FloorMod", op("Abs", a), op("Abs", b)), op("Sign", a))


EXPANSIONS: dict[str, Callable[..., Value]] = {
    "Erfc": _erfc,
    "Log1p": _log1p,
    "Div": ops.div,
    "Rint": partial(op, "Round"),
    "FloorDiv": lambda a, b: op("Floor", ops.div(a, b)),
    "Mod": _truncated_remainder,
    "TruncateMod": _truncated_remainder,
    "Softsign": lambda x: ops.div(x, ops.add(op("Abs", x), 1.0)),
    "DivNoNan": lambda a, b: _zero_where_zero(b, ops.div(a, b)),
    "MulNoNan": lambda a, b: _zero_where_zero(b, ops.mul(a, b)),
    "Xdivy": lambda a, b: _zero_where_zero(a, ops.div(a, b)),
    "Xlogy": lambda a, b: _zero_where_zero(a, ops.mul(a, op("Log", b))),
    "Xlog1py": lambda a, b: _zero_where_zero(a, ops.mul(a, _log1p(b))),
}


@guard(*EXPANSIONS, dtype="float32")
def expand(node: Node) -> Value:
    return EXPANSIONS[node.op](*node.inputs)


@rewrite("ClipByValue")
def clip(node: Node) -> Value:
    x, low, high = node.inputs
    return op("Maximum", op("Minimum", x, high), low)


@rewrite("Bucketize")
def bucketize(node: Node) -> Value:
    """The number of boundaries at or below x."""
    x = ops.cast(node.inputs[0], "float32")
    passed = op("GreaterEqual", ops.reshape(x, [*ops.sizes(x), 1]), np.array(node.attrs["boundaries"]))
    return ops.reduce("Sum", ops.cast(passed, "int32"), [x.rank])


@guard("Cast")
def cast(node: Node) -> Value | None:
    """wasm casts to bool by keeping the lowest byte."""
    (x,) = node.inputs
    if x.dtype == node.output.dtype:
        return x
    if node.output.dtype != "bool":
        return None
    return ops.emit("NotEqual", [x, ops.const(0, x.dtype)], "bool", x.inferred_shape)


@guard("Maximum", "Minimum", dtype="float32")
def keep_nan_of_either_operand(node: Node) -> Value | None:
    """wasm drops a NaN in the second operand."""
    a, b = node.inputs
    if _has_no_nan(b):
        return None
    return op(node.op, b, a) if _has_no_nan(a) else ops.select(op("IsNan", b), b, raw(op(node.op, a, b)))


@guard("Sign", dtype="float32")
def keep_nan_in_sign(node: Node) -> Value:
    (x,) = node.inputs
    return ops.select(op("IsNan", x), x, raw(op("Sign", x)))


@guard("Relu6", dtype="float32")
def keep_nan_in_relu6(node: Node) -> Value:
    """relu6(x) + 0 sigmoid(x), whose second term is NaN only where x is. wasm's relu6(NaN) is 0."""
    (x,) = node.inputs
    return ops.add(raw(op("Relu6", x)), ops.mul(op("Sigmoid", x), 0.0))


@guard("Pow", dtype="float32")
def power(node: Node) -> Value | None:
    """Small powers multiply. 1^y and (-1)^inf are 1, where JavaScript says NaN."""
    x, y = node.inputs
    if constants.scalar(y) in (2, 3) and x.shape == node.output.shape:
        return op("Square", x) if constants.scalar(y) == 2 else ops.mul(op("Square", x), x)
    if (exponents := constants.literal(y)) is not None and np.isfinite(exponents).all():
        return None
    is_one = op("LogicalOr", op("Equal", x, 1.0), op("LogicalAnd", op("Equal", x, -1.0), op("IsInf", y)))
    return ops.select(is_one, 1.0, raw(op("Pow", x, y)))


@rewrite("Mul")
def gelu_with_erf(node: Node) -> Value | None:
    """x erfc(c x) = x (1 - erf(c x)): GELU does not need erfc's accuracy far out in the tail."""
    for x, gate in either_order(node):
        if gate.op == "Erfc" and _unscaled(gate.node.inputs[0]) is _unscaled(x):
            return ops.mul(x, ops.sub(1.0, op("Erf", gate.node.inputs[0])))
    return None


def spare_hard_swish(model: Model) -> None:
    """In x relu6(x + 3), a NaN comes through the other factor, so the Relu6 needs no guard."""
    for x, gate in (pair for node in model.all_nodes() if node.op == "Mul" for pair in either_order(node)):
        relu = _unscaled(gate)
        if relu.op == "Relu6" and _unscaled(x) in relu.node.inputs[0].node.inputs:
            raw(relu)


@rewrite("AddV2")
def tanh_gate_as_sigmoid(node: Node) -> Value | None:
    """1 + tanh(x) = 2 sigmoid(2 x). wasm has vector code for sigmoid only."""
    for one, tanh in either_order(node):
        if tanh.op == "Tanh" and used_once(tanh) and constants.scalar(one) == 1 and tanh.shape == node.output.shape:
            return ops.mul(op("Sigmoid", ops.mul(tanh.node.inputs[0], 2.0)), 2.0)
    return None


def _has_no_nan(value: Value) -> bool:
    array = constants.literal(value)
    return array is not None and not np.isnan(array).any()


def _unscaled(value: Value) -> Value:
    """Without its constant factors."""
    while value.op in ("Neg", "Mul", "RealDiv"):
        varying = [operand for operand in value.node.inputs if constants.scalar(operand) is None]
        if len(varying) != 1:
            break
        (value,) = varying
    return value


ACTIVATIONS = [gelu_with_erf, tanh_gate_as_sigmoid]
REWRITES = [expand, clip, bucketize, cast, keep_nan_of_either_operand, keep_nan_in_sign, power]
