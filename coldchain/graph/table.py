"""Each op that passes reason about, declared once: its result's shape and type, its traits, and its NumPy form.

A TensorFlow source may bring any other op. It keeps the shapes that TensorFlow inferred, and has no traits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

import numpy as np

from coldchain.graph import fake_quantizing, shapes
from coldchain.graph.ir import Node, Shape


class Trait(Flag):
    PURE = auto()  # equal operands give one equal result, and nothing else happens
    UNARY = auto()
    BROADCASTING = auto()
    REDUCTION = auto()
    VIEW = auto()  # shares its operand's memory
    LINEAR_LAYER = auto()  # linear in operand 1, its weights, with channels on the result's last axis
    LEAF = auto()  # a constant
    ORDERING = auto()  # false where an operand is NaN
    PARTIAL = auto()  # NaN outside its domain
    LOOP = auto()
    BRANCH = auto()
    SWITCH = auto()


@dataclass(frozen=True)
class Op:
    shape: Callable[..., Shape] | None  # of the operands and attributes; None where the node alone says
    traits: Trait = Trait.PURE
    evaluate: Callable[..., Any] | None = None  # of the node and its operands' arrays
    dtype: str | int | None = 0  # a type, the operand whose type it has, or None where the node alone says


def _plain(function: Callable[..., Any] | None) -> Callable[..., Any] | None:
    return function and (lambda node, *operands: function(*operands))


def _unary(function: Callable[..., Any] | None = None, also: Trait = Trait.PURE, dtype: str | int | None = 0) -> Op:
    return Op(shapes.same, Trait.PURE | Trait.UNARY | also, _plain(function), dtype)


def _binary(function: Callable[..., Any] | None = None, also: Trait = Trait.PURE, dtype: str | int = 0) -> Op:
    return Op(shapes.broadcast, Trait.PURE | Trait.BROADCASTING | also, _plain(function), dtype)


def _reduction(function: Callable[..., Any] | None = None) -> Op:
    def evaluate(node: Node, x: Any, axes: Any) -> Any:
        return function and function(x, tuple(axes.flat), keepdims=node.attrs.get("keep_dims", False))

    return Op(shapes.reduced, Trait.PURE | Trait.REDUCTION, function and evaluate)


def _view(shape: Callable[..., Shape]) -> Op:
    return Op(shape, Trait.PURE | Trait.VIEW, lambda node, x, *_: x.reshape(node.output.fixed_shape))


def _sliced(node: Node, x: Any, begin: Any, _: Any) -> Any:
    return x[tuple(slice(start, start + size) for start, size in zip(begin, node.output.shape, strict=True))]


def _multiplied(node: Node, *operands: Any) -> Any:
    """In float64, so that the order of the sums, which differs between processors, does not show."""
    a, b = (x.swapaxes(-1, -2) if flip else x for x, flip in zip(operands, shapes.flips(node.attrs), strict=True))
    return np.matmul(a, b, dtype=np.float64 if a.dtype == np.float32 else None)


_LAYER = Trait.PURE | Trait.LINEAR_LAYER
_BY_NAMES = {
    "Const ImmutableConst": Op(None, Trait.PURE | Trait.LEAF, dtype=None),
    "Abs": _unary(np.abs),
    "Exp": _unary(np.exp),
    "Neg": _unary(np.negative),
    "Square": _unary(np.square),
    "Sqrt": _unary(np.sqrt, Trait.PARTIAL),
    "Rsqrt": _unary(lambda x: 1 / np.sqrt(x), Trait.PARTIAL),
    "Cast": _unary(np.asarray, dtype=None),  # every result is cast to its node's type
    "Log": _unary(np.log, Trait.PARTIAL),
    "Log1p": _unary(np.log1p, Trait.PARTIAL),
    "Cos": _unary(np.cos),
    "Sin": _unary(np.sin),
    "Tanh": _unary(np.tanh),
    "Expm1": _unary(np.expm1),
    "Reciprocal": _unary(np.reciprocal),
    "Relu": _unary(lambda x: np.maximum(x, 0)),
    "Sigmoid": _unary(lambda x: 1 / (1 + np.exp(-x))),
    "Softplus": _unary(lambda x: np.logaddexp(x, 0)),
    "Acos Acosh Asin Atanh": _unary(also=Trait.PARTIAL),
    "Asinh Atan Ceil Cosh Elu Erf Erfc Floor LeakyRelu LogicalNot Relu6 Round Selu Sign Sinh Tan": _unary(),
    "IsFinite IsInf IsNan": _unary(dtype="bool"),
    "AddV2": _binary(np.add),
    "Sub": _binary(np.subtract),
    "Mul": _binary(np.multiply),
    "RealDiv": _binary(np.divide),
    "Maximum": _binary(np.maximum),
    "Minimum": _binary(np.minimum),
    "SelectV2": _binary(np.where, dtype=1),
    "Atan2 BitwiseAnd FloorDiv FloorMod LogicalAnd LogicalOr Pow": _binary(),
    "SquaredDifference": _binary(lambda a, b: np.square(a - b)),
    "Equal NotEqual": _binary(dtype="bool"),
    "Greater GreaterEqual Less LessEqual": _binary(also=Trait.ORDERING, dtype="bool"),
    "Max": _reduction(np.max),
    "Mean": _reduction(np.mean),
    "Sum": _reduction(np.sum),
    "Min": _reduction(np.min),
    "Prod": _reduction(np.prod),
    "All Any": _reduction(),
    "ArgMax ArgMin": Op(shapes.reduced, dtype=None),
    " ".join(fake_quantizing.OPS): Op(shapes.same, evaluate=fake_quantizing.evaluate),
    "Cumprod Cumsum LogSoftmax Softmax": Op(shapes.same),
    "Reshape": _view(shapes.reshaped),
    "ExpandDims": _view(shapes.expanded),
    "Squeeze": _view(shapes.squeezed),
    "Identity": Op(shapes.same, evaluate=_plain(np.asarray)),
    "Transpose": Op(shapes.transposed, evaluate=_plain(np.transpose)),
    "ReverseV2": Op(shapes.same, evaluate=_plain(lambda x, axes: np.flip(x, tuple(axes)))),
    "Slice": Op(shapes.sliced, evaluate=_sliced),
    "ConcatV2": Op(shapes.joined, evaluate=_plain(lambda *xs: np.concatenate(xs[:-1], int(xs[-1])))),
    "Pack": Op(shapes.stacked, evaluate=lambda node, *xs: np.stack(xs, node.attrs.get("axis", 0))),
    "GatherV2": Op(shapes.gathered, evaluate=_plain(lambda x, indices, axis: np.take(x, indices, int(axis)))),
    "GatherNd": Op(shapes.gathered_nd),
    "MirrorPad Pad PadV2": Op(shapes.padded),
    "Tile": Op(shapes.tiled),
    "BroadcastTo": Op(lambda x, sizes, **_: shapes.common(x.shape, shapes.given(sizes))),
    "Fill": Op(lambda sizes, x, **_: shapes.given(sizes), dtype=1),
    "Range": Op(lambda *_, **__: (None,)),
    "Shape": Op(lambda x, **_: (x.rank,), dtype=None),
    "MatMul": Op(shapes.multiplied, _LAYER, _multiplied),
    "BatchMatMulV2": Op(shapes.multiplied, evaluate=_multiplied),
    "Conv2D": Op(shapes.convolved, _LAYER),
    "Conv3D": Op(shapes.convolved),
    "DepthwiseConv2dNative": Op(shapes.convolved_by_channel, _LAYER),
    "Conv2DBackpropInput": Op(lambda sizes, *_, **__: shapes.given(sizes), _LAYER, dtype=1),
    "AvgPool AvgPool3D MaxPool MaxPool3D": Op(shapes.pooled),
    "While StatelessWhile": Op(None, Trait.LOOP, dtype=None),
    "If StatelessIf": Op(None, Trait.BRANCH, dtype=None),
    "Case StatelessCase": Op(None, Trait.SWITCH, dtype=None),
}
OPS = {name: op for names, op in _BY_NAMES.items() for name in names.split()}


def having(traits: Trait) -> tuple[str, ...]:
    """The ops with any of these traits."""
    return tuple(name for name, op in OPS.items() if op.traits & traits)


BROADCASTING = having(Trait.BROADCASTING)
ELEMENTWISE = having(Trait.UNARY | Trait.BROADCASTING)
REDUCTIONS = having(Trait.REDUCTION)
LINEAR_LAYERS = having(Trait.LINEAR_LAYER)
VIEWS = having(Trait.VIEW)
LEAVES = having(Trait.LEAF)
LOOPS = having(Trait.LOOP)
BRANCHES = having(Trait.BRANCH)
CONTROL_FLOW = having(Trait.LOOP | Trait.BRANCH | Trait.SWITCH)
EVALUATORS = {name: op.evaluate for name, op in OPS.items() if op.evaluate}
