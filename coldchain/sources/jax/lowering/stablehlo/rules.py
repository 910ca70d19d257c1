"""What each StableHLO op is in JAX."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from coldchain.core.errors import UnsupportedError
from coldchain.sources.jax.lowering.stablehlo import attributes
from coldchain.sources.jax.lowering.stablehlo.sizes import Known, as_array, as_arrays

if TYPE_CHECKING:
    from coldchain.sources.jax.lowering.stablehlo.interpreting import Frame


class Op:
    """One op, with the values of its operands. `op[name]` is an attribute."""

    def __init__(self, frame: Frame, operation: Any, name: str) -> None:
        self.frame, self.operation, self.name = frame, operation, name
        self.values = [frame.values[operand] for operand in operation.operands]

    def __getitem__(self, name: str) -> Any:
        if name == "direction":
            return stablehlo.ComparisonDirectionAttr(self["comparison_direction"]).value
        return attributes.plain(self.operation.attributes[name])

    def get(self, name: str, default: Any) -> Any:
        return self[name] if name in self.operation.attributes else default

    @cached_property
    def dtype(self) -> Any:
        return attributes.dtype_of(self.operation.results[0].type)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result, as written: a dynamic size is negative."""
        return tuple(self.operation.results[0].type.shape)

    def array(self, at: int) -> Any:
        return as_array(self.values[at])

    def arrays(self, end: int | None = None) -> list[Any]:
        return as_arrays(self.values[:end])

    def sizes(self, at: int) -> Any:
        if not isinstance(self.values[at], Known):
            raise UnsupportedError(f"The exported program has a {self.name} whose sizes depend on values.")
        return self.values[at].items.tolist()

    def maker(self, at: int, *names: str) -> Op | None:
        """The op that gave an operand, if it has one of these names."""
        owner = self.operation.operands[at].owner
        if isinstance(owner, ir.Block):
            return None
        name = owner.operation.name.removeprefix("stablehlo.")
        return Op(self.frame, owner.operation, name) if not names or name in names else None

    def narrowest(self, at: int) -> Any:
        """An operand, or the scalar that it is a broadcast of."""
        broadcast = self.maker(at, "broadcast_in_dim", "dynamic_broadcast_in_dim")
        return broadcast.array(0) if broadcast and not broadcast.operation.operands[0].type.rank else self.array(at)


Rule = Callable[[Op], Any]


def _plain(function: Callable[..., Any]) -> Rule:
    return lambda op: function(*op.arrays())


def _binary(function: Callable[..., Any], on_bools: Callable[..., Any] | None = None) -> Rule:
    """JAX takes a scalar on either side, and our rules do more with one."""

    def rule(op: Op) -> Any:
        a, b = op.array(0), op.narrowest(1)
        a = op.narrowest(0) if np.ndim(b) else a
        return (on_bools if on_bools and a.dtype == bool else function)(a, b)

    return rule


def _divide(op: Op) -> Any:
    """JAX writes a sigmoid out as 1 / (1 + exp(-x))."""
    total = op.maker(1, "add")
    power = total and total.maker(1, "exponential")
    negated = power and power.maker(0, "negate")
    if (
        total
        and negated
        and all(isinstance(x, np.ndarray) and x.shape == () and x == 1 for x in (op.narrowest(0), total.narrowest(0)))
    ):
        return lax.logistic(negated.array(0))
    return _binary(lax.div)(op)


def _convert(op: Op) -> Any:
    x = op.array(0)
    stays_constant = isinstance(x, np.ndarray) and not x.ndim and op.dtype.kind == x.dtype.kind
    return x.astype(op.dtype) if stays_constant else lax.convert_element_type(x, op.dtype)


def _broadcast(op: Op, shape: Any) -> Any:
    x, axes = op.array(0), op["broadcast_dimensions"]
    if not len(shape):
        return x
    order = np.argsort(axes).tolist()
    return lax.broadcast_in_dim(lax.transpose(x, order) if axes != sorted(axes) else x, shape, sorted(axes))


def _pad(op: Op, *edges: Any) -> Any:
    return lax.pad(op.array(0), op.array(1), list(zip(*edges, strict=True)))


def _real_dynamic_slice(op: Op) -> Any:
    if isinstance(op.values[1], Known) and isinstance(op.values[2], Known):
        return lax.slice(op.array(0), op.sizes(1), op.sizes(2), op.sizes(3))
    end = op.maker(2, "add")  # the start, which depends on values, plus the sizes
    if end is None or end.operation.operands[0] != op.operation.operands[1]:
        return op.sizes(2)
    return lax.dynamic_slice(op.array(0), list(op.array(1)), end.sizes(1), allow_negative_indices=False)


def _dot(op: Op) -> Any:
    numbers = stablehlo.DotDimensionNumbers(op["dot_dimension_numbers"])
    summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    return lax.dot_general(*op.arrays(), (summed, batch), preferred_element_type=op.dtype)


def _convolution(op: Op, padding: Any) -> Any:
    n = stablehlo.ConvDimensionNumbers(op["dimension_numbers"])
    axes, kernel_axes = n.input_spatial_dimensions, n.kernel_spatial_dimensions
    layout = lax.ConvDimensionNumbers(
        (n.input_batch_dimension, n.input_feature_dimension, *axes),
        (n.kernel_output_feature_dimension, n.kernel_input_feature_dimension, *kernel_axes),
        (n.output_batch_dimension, n.output_feature_dimension, *n.output_spatial_dimensions),
    )
    ones = [1] * len(axes)
    image, kernel = op.arrays(2)
    if any(mirrored := op.get("window_reversal", [])):
        kernel = lax.rev(kernel, [axis for axis, flag in zip(kernel_axes, mirrored, strict=True) if flag])
    strides, spacings, dilations = (op.get(name, ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    padding = [tuple(pair) for pair in padding or [(0, 0)] * len(ones)]
    if not all(isinstance(edge, int) for pair in padding for edge in pair):  # JAX takes such padding only by name
        spans = [(kernel.shape[axis] - 1) * gap + 1 for axis, gap in zip(kernel_axes, dilations, strict=True)]
        if spacings == ones and padding == lax.padtype_to_pads([image.shape[a] for a in axes], spans, strides, "SAME"):
            padding = "SAME"
        else:
            edges = {axis: (*pair, gap - 1) for axis, pair, gap in zip(axes, padding, spacings, strict=True)}
            image = lax.pad(image, np.zeros((), image.dtype), [edges.get(a, (0, 0, 0)) for a in range(image.ndim)])
            padding, spacings = "VALID", ones
    return lax.conv_general_dilated(
        image,
        kernel,
        strides,
        padding,
        spacings,
        dilations,
        layout,
        op["feature_group_count"],
        op["batch_group_count"],
        preferred_element_type=op.dtype,
    )


def index_vectors(indices: Any, axis: int) -> Any:
    """JAX has them along the last axis."""
    return indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)


def _gather(op: Op, sizes: Any) -> Any:
    n = stablehlo.GatherDimensionNumbers(op["dimension_numbers"])
    fields = (
        n.offset_dims,
        n.collapsed_slice_dims,
        n.start_index_map,
        n.operand_batching_dims,
        n.start_indices_batching_dims,
    )
    # Every gather clamps. One whose result is then masked has no meaning past the end, as `jnp.take` has none.
    is_masked = any(use.owner.operation.name == "stablehlo.select" for use in op.operation.results[0].uses)
    indices = index_vectors(op.array(1), n.index_vector_dim)
    numbers = lax.GatherDimensionNumbers(*map(tuple, fields))
    return lax.gather(op.array(0), indices, numbers, sizes, mode="promise_in_bounds" if is_masked else "clip")


def _fft(op: Op) -> Any:
    return lax.fft(op.array(0), stablehlo.FftTypeAttr(op["fft_type"]).value, tuple(op["fft_length"]))


UNARY = {
    **{name: name for name in ("abs", "cbrt", "ceil", "floor", "imag", "is_finite", "log", "real", "rsqrt")},
    **{name: name for name in ("sign", "sqrt", "tan", "tanh", "logistic")},
    "cosine": "cos",
    "sine": "sin",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "negate": "neg",
    "log_plus_one": "log1p",
    "not": "bitwise_not",
    "popcnt": "population_count",
    "count_leading_zeros": "clz",
    **{f"chlo.{name}": name for name in ("erf", "erfc", "erf_inv", "sinh", "cosh", "lgamma", "digamma")},
    **{f"chlo.{name}": name for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "@mhlo.erf": "erf",
    "@mhlo.tan": "tan",
}
BINARY = {
    **{name: name for name in ("atan2", "complex", "shift_left", "shift_right_arithmetic", "shift_right_logical")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "subtract": "sub",
    "maximum": "max",
    "minimum": "min",
    "power": "pow",
    "remainder": "rem",
}
# These only say where values lie, or in what order they are computed.
PASSED_ON = (
    *("optimization_barrier", "sdy.sharding_constraint", "sdy.reshard", "@Sharding", "@LayoutConstraint"),
    *("@annotate_device_placement", "@xla.sdy.FuncResultSharding"),
)

RULES: dict[str, Rule] = {
    **{name: _plain(getattr(lax, function)) for name, function in UNARY.items()},
    **{name: _binary(getattr(lax, function)) for name, function in BINARY.items()},
    **dict.fromkeys(PASSED_ON, lambda op: op.values),
    "add": _binary(lax.add, lax.bitwise_or),
    "multiply": _binary(lax.mul, lax.bitwise_and),
    "divide": _divide,
    "compare": lambda op: _binary(getattr(lax, op["direction"].lower()))(op),
    "select": _plain(lax.select),
    "clamp": lambda op: lax.clamp(op.narrowest(0), op.array(1), op.narrowest(2)),
    "round_nearest_afz": _plain(lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)),
    "round_nearest_even": _plain(lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)),
    "convert": _convert,
    "bitcast_convert": lambda op: lax.bitcast_convert_type(op.array(0), op.dtype),
    "reduce_precision": lambda op: lax.reduce_precision(op.array(0), op["exponent_bits"], op["mantissa_bits"]),
    "iota": lambda op: lax.broadcasted_iota(op.dtype, op.shape, op["iota_dimension"]),
    "dynamic_iota": lambda op: lax.broadcasted_iota(op.dtype, op.sizes(0), op["iota_dimension"]),
    "broadcast_in_dim": lambda op: _broadcast(op, op.shape),
    "dynamic_broadcast_in_dim": lambda op: _broadcast(op, op.sizes(1)),
    "reshape": lambda op: lax.reshape(op.array(0), op.shape),
    "dynamic_reshape": lambda op: lax.reshape(op.array(0), op.sizes(1)),
    "transpose": lambda op: lax.transpose(op.array(0), op["permutation"]),
    "reverse": lambda op: lax.rev(op.array(0), op["dimensions"]),
    "concatenate": lambda op: lax.concatenate(op.arrays(), op["dimension"]),
    "pad": lambda op: _pad(op, op["edge_padding_low"], op["edge_padding_high"], op["interior_padding"]),
    "dynamic_pad": lambda op: _pad(op, op.sizes(2), op.sizes(3), op.sizes(4)),
    "slice": lambda op: lax.slice(op.array(0), op["start_indices"], op["limit_indices"], op["strides"]),
    "real_dynamic_slice": _real_dynamic_slice,
    "dynamic_slice": lambda op: lax.dynamic_slice(
        op.array(0), op.arrays()[1:], op["slice_sizes"], allow_negative_indices=False
    ),
    "dynamic_update_slice": lambda op: lax.dynamic_update_slice(
        *op.arrays(2), op.arrays()[2:], allow_negative_indices=False
    ),
    "gather": lambda op: _gather(op, op["slice_sizes"]),
    "dynamic_gather": lambda op: _gather(op, op.sizes(2)),
    "dot_general": _dot,
    "convolution": lambda op: _convolution(op, op.get("padding", None)),
    "dynamic_conv": lambda op: _convolution(op, op.sizes(2)),
    "chlo.top_k": lambda op: lax.top_k(op.array(0), op["composite_attributes"]["k"]),
    "@mhlo.topk": lambda op: lax.top_k(op.array(0), op["mhlo.attributes"]["k"]),
    "@stablehlo.dynamic_top_k": lambda op: lax.top_k(op.array(0), op.sizes(1)),
    "fft": _fft,
}
