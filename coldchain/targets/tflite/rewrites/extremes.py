"""XNNPACK's functions are approximations that fail on large operands. Each is helped unless its operand stays small."""

from collections.abc import Callable

from coldchain.graph import bounds, constants, ops, rewriting
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.ops import elementwise, mul
from coldchain.targets.tflite.rewrites import at_run_time

UNDELEGATED_RANK = 7
LARGEST_ANGLE = 2.0**12
LARGEST_EXPONENT = 88.0
LARGEST_RADICAND = 2.0**125
SHORTEST_AVERAGE = 8


def _undelegated(op: str, x: Value) -> Value:
    """XNNPACK leaves a tensor of this rank to LiteRT's own kernel, which reduces any angle exactly."""
    shape = (*[1] * (UNDELEGATED_RANK - 1), x.size)
    flat = ops.emit("tfl.RESHAPE", [x, ops.vector([-1 if size is None else size for size in shape])], x.dtype, shape)
    return ops.emit("tfl.RESHAPE", [ops.emit(op, [flat], x.dtype, shape), ops.shape_of(x)], x.dtype, x.inferred_shape)


def _exp(x: Value) -> Value:
    return elementwise("Square", elementwise("Exp", mul(x, 0.5)))


def _in_two_factors(op: str, limit: float, combine: Callable[[Value, Value], Value]) -> Callable[[Value], Value]:
    """x = min(x, limit) max(x / limit, 1)"""
    return lambda x: combine(
        elementwise(op, elementwise("Minimum", x, limit)), elementwise(op, elementwise("Maximum", ops.div(x, limit), 1))
    )


# For each op, the operand up to which XNNPACK is right, and a form that is right for all.
HELPED: dict[str, tuple[float, Callable[[Value], Value]]] = {
    "Sin": (LARGEST_ANGLE, lambda x: _undelegated("tfl.SIN", x)),
    "Cos": (LARGEST_ANGLE, lambda x: _undelegated("tfl.COS", x)),
    "Tan": (LARGEST_ANGLE, lambda x: ops.div(_undelegated("tfl.SIN", x), _undelegated("tfl.COS", x))),
    "Exp": (LARGEST_EXPONENT, _exp),
    "Expm1": (LARGEST_EXPONENT, lambda x: mul(elementwise("Tanh", mul(x, 0.5)), ops.add(_exp(x), 1))),
    "Sqrt": (LARGEST_RADICAND, _in_two_factors("Sqrt", LARGEST_RADICAND, mul)),
    "Rsqrt": (LARGEST_RADICAND, _in_two_factors("Rsqrt", LARGEST_RADICAND, mul)),
    "Log": (LARGEST_RADICAND, _in_two_factors("Log", LARGEST_RADICAND, ops.add)),
}


def guard(model: Model, on_gpu: bool) -> None:
    for graph in model.graphs():
        rewriting.sweep(graph, [_helping(bounds.Analysis(graph), on_gpu)])  # once, as the new forms hold the same ops


def _helping(found: bounds.Analysis, on_gpu: bool) -> rewriting.Rewrite:
    @at_run_time(*HELPED)
    def helped(node: Node) -> Value | None:
        (x,), (limit, form) = node.inputs, HELPED[node.op]
        largest = found[x].magnitude if limit == LARGEST_ANGLE else found[x].high
        if x.dtype != "float32" or largest <= limit or (limit == LARGEST_RADICAND and _is_an_average(x)):
            return None
        return None if on_gpu and limit == LARGEST_ANGLE else form(x)

    return helped


def _is_an_average(x: Value) -> bool:
    """As a variance is. Its sum has either overflowed, or is many times larger than it."""
    while x.op in ("Reshape", "Relu") or (x.op in ("AddV2", "Maximum", "Sub") and _adds_little(x.node)):
        x = x.node.inputs[0]
    axes = constants.integers(x.node.inputs[1]) if x.op == "Mean" else None
    return bool(axes) and any((x.node.inputs[0].shape[axis] or 0) >= SHORTEST_AVERAGE for axis in axes or ())


def _adds_little(node: Node) -> bool:
    other = node.inputs[1]
    if node.op == "Sub":
        return other.op == "Square"
    return (number := constants.scalar(other)) is not None and number <= 1


@at_run_time("Pow")
def whole_power(node: Node) -> Value | None:
    """x^n = (x x)^(n // 2) x^(n mod 2). For a whole exponent, the kernel stops short of infinity."""
    x, exponent = node.inputs[0], constants.scalar(node.inputs[1]) or 0
    if x.dtype != "float32" or exponent not in range(1, 65) or x.shape != node.output.shape:
        return None
    if exponent == 1:
        return x
    even = elementwise("Pow", elementwise("Square", x), exponent // 2)
    return mul(even, x) if exponent % 2 else even
