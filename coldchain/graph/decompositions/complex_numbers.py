"""TensorFlow's complex ops, on real and imaginary parts. Each gives a `Complex` of its parts, which the next undoes."""

import re
from collections.abc import Callable
from functools import reduce

from coldchain.graph import constants, ops
from coldchain.graph.bounds import MOVING
from coldchain.graph.decompositions import fourier
from coldchain.graph.decompositions.elementwise import absolute, equal, filled, maximum, sqrt, square
from coldchain.graph.decompositions.fourier import Parts, conjugate, times
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import add, div, elementwise, mul
from coldchain.graph.rewriting import Replacement, rewrite

PART_TYPES = {"complex64": "float32", "complex128": "float64"}
LINEAR = (*MOVING, "AddV2", "Sub", "Neg", "Sum", "Mean", "Cumsum", "Roll", "ZerosLike", "Shape", "Size")
TRANSFORMS = [f"{kind}FFT{rank}" for kind in ("", "I", "R", "IR") for rank in ("", "2D", "3D")]


def _parts(z: Value) -> Parts:
    dtype = PART_TYPES[z.dtype]
    if constants.is_constant(z):
        return fourier.constant(constants.evaluate(z), dtype)
    if z.op != "Complex":
        return Parts(*(ops.emit(op, [z], dtype, z.inferred_shape) for op in ("Real", "Imag")))
    real, imag = z.node.inputs
    if real.shape == imag.shape:
        return Parts(real, imag)
    return Parts(add(real, filled(imag, 0)), add(imag, filled(real, 0)))


def _joined(z: Parts, like: Value) -> Value:
    return ops.emit("Complex", list(z), like.dtype, like.inferred_shape)


def _magnitude(z: Parts) -> Value:
    """Scaled, so that the squares neither overflow nor vanish."""
    larger = maximum(*map(absolute, z))
    scale = ops.select(elementwise("LogicalOr", equal(larger, 0), elementwise("IsInf", larger)), 1, larger)
    return mul(scale, sqrt(add(*(square(div(x, scale)) for x in z))))


def _quotient(a: Parts, b: Parts) -> Parts:
    size = _magnitude(b)
    return Parts(*(div(x, size) for x in times(a, conjugate(Parts(*(div(x, size) for x in b))))))


def _exp(z: Parts) -> Parts:
    return Parts(*(mul(elementwise("Exp", z.real), elementwise(op, z.imag)) for op in ("Cos", "Sin")))


FORMULAS: dict[str, Callable[..., Parts | Value]] = {
    "Angle": lambda z: elementwise("Atan2", z.imag, z.real),
    "ComplexAbs": _magnitude,
    "Conj": conjugate,
    "Exp": _exp,
    "Imag": lambda z: z.imag,
    "Mul": times,
    "Real": lambda z: z.real,
    "RealDiv": _quotient,
    "Square": lambda z: times(z, z),
}


@rewrite(*FORMULAS)
def by_formula(node: Node) -> Value | None:
    first = node.inputs[0]
    if first.dtype not in PART_TYPES or (node.op in ("Real", "Imag") and first.op != "Complex"):
        return None
    result = FORMULAS[node.op](*map(_parts, node.inputs))
    return _joined(result, node.output) if isinstance(result, Parts) else result


@rewrite(*LINEAR)
def part_by_part(node: Node) -> Replacement:
    split = [_parts(x) if x.dtype in PART_TYPES else (x, x) for x in node.inputs]
    if not any(isinstance(each, Parts) for each in split) or (node.op == "Shape" and node.inputs[0].op != "Complex"):
        return None
    real, imag = (ops.rebuilt(node, [each[index] for each in split]) for index in (0, 1))
    if node.output.dtype not in PART_TYPES:
        return real.outputs
    for value in (*real.outputs, *imag.outputs):
        value.dtype = PART_TYPES[node.output.dtype]
    return [_joined(Parts(*parts), old) for *parts, old in zip(real.outputs, imag.outputs, node.outputs, strict=True)]


@rewrite("Cast")
def cast(node: Node) -> Value | None:
    """A cast to a real type keeps the real part."""
    (x,), result = node.inputs, node.output
    if x.dtype not in PART_TYPES and result.dtype not in PART_TYPES:
        return None
    if result.dtype not in PART_TYPES:
        return None if result.dtype == "bool" else ops.cast(_parts(x).real, result.dtype)
    dtype = PART_TYPES[result.dtype]
    parts = _parts(x) if x.dtype in PART_TYPES else (x, filled(ops.cast(x, dtype), 0))
    return _joined(Parts(*(ops.cast(part, dtype) for part in parts)), result)


@rewrite("Pow")
def whole_power(node: Node) -> Value | None:
    z, exponent = node.inputs[0], constants.scalar(node.inputs[1]) or 0
    if z.dtype not in PART_TYPES or exponent not in range(1, 9) or z.shape != node.output.shape:
        return None
    return _joined(reduce(times, [_parts(z)] * int(exponent)), node.output)


@rewrite("MatMul", "BatchMatMulV2")
def matrix_product(node: Node) -> Value | None:
    """An adjoint is a conjugate too, which a transpose is not."""
    if node.output.dtype not in PART_TYPES:
        return None
    a, b = (_parts(x) for x in node.inputs)
    a, b = (conjugate(z) if node.attrs.get(key) else z for z, key in ((a, "adj_x"), (b, "adj_y")))
    return _joined(times(a, b, lambda x, y: ops.apply(node.op, x, y, **node.attrs)), node.output)


@rewrite(*TRANSFORMS)
def transform(node: Node) -> Value:
    """TensorFlow pads a short input before this op, and the op itself crops a long one."""
    x, (inverse, real, rank) = node.inputs[0], re.findall(r"(I?)(R?)FFT(\d?)", node.op)[0]
    count = int(rank or 1)
    lengths = ops.items(node.inputs[1], [None] * count) if real else ops.sizes(x)[-count:]
    if inverse:
        outer = [*[-1] * (x.rank - count), *lengths[:-1], -1]
        given = Parts(*(ops.slice_(part, [0] * x.rank, outer) for part in _parts(x)))
        result = fourier.inverse(given, lengths, bool(real))
        return _joined(result, node.output) if isinstance(result, Parts) else result[0]
    signal = (ops.slice_(x, [0] * x.rank, [*[-1] * (x.rank - count), *lengths]),) if real else _parts(x)
    return _joined(fourier.forward(signal, lengths), node.output)


REWRITES = [by_formula, part_by_part, cast, whole_power, matrix_product, transform]
