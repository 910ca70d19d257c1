"""Elementwise functions that a backend gets wrong or runs slowly."""

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.decompositions.elementwise import ELEMENTWISE, rounds_apart
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.rewriting import either_order, rewrite, used_once
from coldchain.targets.tfjs.rewrites.guards import guard, raw
from coldchain.targets.tfjs.rewrites.integers import is_a_size

op = ops.elementwise


@guard("FloorDiv", dtype="float32")
def floor_divide(node: Node) -> Value:
    """TF.js's own is for integers."""
    return ELEMENTWISE["FloorDiv"](*node.inputs)


@guard("Cast")
def cast(node: Node) -> Value | None:
    """wasm casts to bool by keeping the lowest byte, and the cpu backend does not round an integer to float32."""
    (x,) = node.inputs
    if x.dtype == node.output.dtype:
        return x
    if (x.dtype, node.output.dtype) == ("int32", "float32") and not is_a_size(x):
        return ops.mul(raw(ops.cast(x, "float32")), 1)
    if node.output.dtype != "bool":
        return None
    return ops.emit("NotEqual", [x, ops.const(0, x.dtype)], "bool", x.inferred_shape)


@guard("Maximum", "Minimum", dtype="float32")
def keep_nan_of_either_operand(node: Node) -> Value | None:
    """wasm drops a NaN in the second operand."""
    a, b = node.inputs
    if constants.has_no_nan(b):
        return None
    return op(node.op, b, a) if constants.has_no_nan(a) else ops.select(op("IsNan", b), b, raw(op(node.op, a, b)))


@guard("Sign", dtype="float32")
def sign(node: Node) -> Value:
    """wasm takes a NaN, and any number below 1e-7, for zero."""
    (x,) = node.inputs
    return ops.select(op("Greater", x, 0), 1, ops.select(op("Less", x, 0), -1, x))


@guard("FloorMod", dtype="float32")
def floored_remainder(node: Node) -> Value | None:
    """TF.js adds the divisor and reduces again, which rounds. Its remainder of magnitudes is exact."""
    a, b = node.inputs
    if all(map(_is_a_magnitude, node.inputs)):
        return None
    truncated = ELEMENTWISE["Mod"](a, b)
    return ops.select(rounds_apart(truncated, b, truncated), ops.add(truncated, b), truncated)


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


def _is_a_magnitude(value: Value) -> bool:
    return value.op == "Abs" or (constants.is_constant(value) and not (constants.evaluate(value) < 0).any())


def _unscaled(value: Value) -> Value:
    """Without its constant factors."""
    while value.op in ("Neg", "Mul", "RealDiv"):
        varying = [operand for operand in value.node.inputs if constants.scalar(operand) is None]
        if len(varying) != 1:
            break
        (value,) = varying
    return value


REWRITES = [floor_divide, cast, keep_nan_of_either_operand, sign, floored_remainder, power]
