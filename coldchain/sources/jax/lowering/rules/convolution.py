"""Every convolution, as a two-dimensional one in NHWC layout.

Below, an image is [batch, *space, channels] and a kernel [*space, inputs per group, outputs].
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.interpreter import Rule
from coldchain.sources.jax.lowering.rules.base import Array, Shape, in_jax, native
from coldchain.sources.jax.lowering.rules.products import complex_product


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis."""

    taps: compat.Dimension = 1
    stride: int = 1
    low: compat.Dimension = 0
    high: compat.Dimension = 0
    spacing: int = 1  # of the input's elements
    dilation: int = 1  # of the window's taps

    @property
    def span(self) -> compat.Dimension:
        return (self.taps - 1) * self.dilation + 1

    @property
    def edges(self) -> tuple[compat.Dimension, compat.Dimension, int]:
        """As `lax.pad` takes them."""
        return self.low, self.high, self.spacing - 1

    def positions(self, size: compat.Dimension) -> compat.Dimension:
        padded = jax.core.max_dim((size - 1) * self.spacing + 1, 0) + self.low + self.high
        return jax.core.max_dim((padded - self.span) // self.stride + 1, 0)

    def pads_as_same(self, size: compat.Dimension) -> bool:
        """Whether TensorFlow's SAME padding gives these windows."""
        ((low, high),) = lax.padtype_to_pads([size], [self.span], [self.stride], "SAME")
        same_count = self.high == high or self.positions(size) == -(-size // self.stride)
        return bool(self.spacing == 1 and self.low == low and same_count)

    def tap(self, x: Array, axis: int, index: int) -> Array:
        """What one tap sees at each position, in an input that is already padded."""
        count, start = self.unpadded().positions(x.shape[axis]), index * self.dilation
        return lax.slice_in_dim(x, start, start + (count - 1) * self.stride + 1, self.stride, axis)

    def unpadded(self) -> "Axis":
        return replace(self, low=0, high=0, spacing=1)


def sliding(taps: Shape, params: dict[str, Any]) -> list[Axis]:
    """From the parameters of a convolution, or of a reduction over windows."""
    names = ("lhs_dilation", "rhs_dilation") if "lhs_dilation" in params else ("base_dilation", "window_dilation")
    spacings, dilations = (params.get(name) or [1] * len(taps) for name in names)
    settings = zip(taps, params["window_strides"], params["padding"], spacings, dilations, strict=True)
    return [Axis(size, stride, low, high, *gaps) for size, stride, (low, high), *gaps in settings]


def padded(image: Array, axes: Sequence[Axis], value: Any = 0) -> Array:
    edges = [(0, 0, 0), *(axis.edges for axis in axes), (0, 0, 0)]
    return lax.pad(image, jnp.asarray(value, image.dtype), edges)


def output_shape(image: Array, axes: Sequence[Axis], channels: compat.Dimension) -> Shape:
    return image.shape[0], *map(Axis.positions, axes, image.shape[1:-1]), channels


def _conv(lhs: Array, rhs: Array, *, dimension_numbers: Any, preferred_element_type: Any, **params: Any) -> Array:
    (batch, channels, *space), (outputs, inputs, *kernel_space), result = dimension_numbers
    image, kernel = lhs.transpose(batch, *space, channels), rhs.transpose(*kernel_space, inputs, outputs)
    axes = sliding(kernel.shape[:-2], params)
    if (groups := params["batch_group_count"]) > 1:  # these become groups of channels
        image = jnp.moveaxis(image.reshape(groups, image.shape[0] // groups, *image.shape[1:]), 0, -2)
        image = image.reshape(*image.shape[:-2], groups * image.shape[-1])
    dtype = preferred_element_type or lhs.dtype
    if image.size == 0 or kernel.size == 0:
        y = jnp.zeros(output_shape(image, axes, kernel.shape[-1]), dtype)
    elif jnp.issubdtype(dtype, np.complexfloating):
        y = complex_product(lambda image, kernel: _in_any_rank(image, kernel, axes), image, kernel)
    elif jnp.issubdtype(dtype, np.floating):
        y = _in_any_rank(image.astype(dtype), kernel.astype(dtype), axes)
    else:
        y = _by_matrix_product(image, kernel, axes, dtype)
    return y.transpose(np.argsort([result[0], *result[2:], result[1]]).tolist())


def _by_matrix_product(image: Array, kernel: Array, axes: Sequence[Axis], dtype: Any) -> Array:
    image, taps = padded(image, axes), []
    for indices in itertools.product(*(range(axis.taps) for axis in axes)):
        seen = image
        for place, (axis, index) in enumerate(zip(axes, indices, strict=True), 1):
            seen = axis.tap(seen, place, index)
        taps.append(seen)
    inputs, outputs = kernel.shape[-2:]
    groups, leading = image.shape[-1] // inputs, taps[0].shape[:-1]
    patches = jnp.stack([tap.reshape(math.prod(leading), groups, inputs) for tap in taps], 1)
    kernel = kernel.reshape(len(taps), inputs, groups, outputs // groups)
    return jnp.einsum("ntgi,tigo->ngo", patches, kernel, preferred_element_type=dtype).reshape(*leading, outputs)


def _in_any_rank(image: Array, kernel: Array, axes: Sequence[Axis]) -> Array:
    shape = output_shape(image, axes, kernel.shape[-1])
    if len(axes) == 2:
        return _planar(image, kernel, axes).reshape(shape)
    if len(axes) < 2:
        added = Axis(stride=axes[0].stride if axes else 1)
        return _in_any_rank(lax.expand_dims(image, [1]), lax.expand_dims(kernel, [0]), [added, *axes]).reshape(shape)
    # The first axis joins the batch, and its taps join the channels.
    first, *rest = axes
    image = padded(image, [first, *(Axis() for _ in rest)])
    flat = image.reshape(*image.shape[:2], math.prod(image.shape[2:]))
    taps = jnp.stack([first.tap(flat, 1, index) for index in range(first.taps)], -1)
    image = taps.reshape(shape[0] * shape[1], *image.shape[2:-1], image.shape[-1] * first.taps)
    kernel = jnp.moveaxis(kernel, 0, -2).reshape(*kernel.shape[1:-2], kernel.shape[-2] * first.taps, kernel.shape[-1])
    return _in_any_rank(image, kernel, rest).reshape(shape)


def _planar(image: Array, kernel: Array, axes: Sequence[Axis]) -> Array:
    axes = [replace(axis, dilation=1) if axis.taps == 1 else axis for axis in axes]
    grouped = image.shape[-1] != kernel.shape[-2]
    depthwise = grouped and kernel.shape[-2] == 1
    strides, dilations = (tuple(getattr(axis, name) for axis in axes) for name in ("stride", "dilation"))
    if any(axis.spacing > 1 for axis in axes) and not grouped and strides == dilations == (1, 1):
        return _transposed(image, kernel, axes)
    if strides != (1, 1) and (dilations != (1, 1) or (depthwise and strides[0] != strides[1])):
        dense = _planar(image, kernel, [replace(axis, stride=1) for axis in axes])
        return lax.slice(dense, (0, 0, 0, 0), dense.shape, (1, *strides, 1))
    if depthwise and dilations != (1, 1):
        return _interleaved(image, kernel, axes)
    shape, padding = output_shape(image, axes, kernel.shape[-1]), "SAME"
    if all(axis.edges == (0, 0, 0) for axis in axes) or not all(map(Axis.pads_as_same, axes, image.shape[1:3])):
        image, padding = padded(image, axes), "VALID"
    if depthwise:
        kernel = kernel.reshape(*kernel.shape[:2], image.shape[-1], kernel.shape[-1] // image.shape[-1])
    op = "DepthwiseConv2dNative" if depthwise else "Conv2D"
    layout = {"strides": (1, *strides, 1), "dilations": (1, *dilations, 1), "data_format": "NHWC"}
    return native(op, image, kernel, shape=shape, padding=padding, **layout)


def _interleaved(image: Array, kernel: Array, axes: Sequence[Axis]) -> Array:
    """A dilated convolution is a plain one on each of the interleaved grids that its taps fall on."""
    shape = output_shape(image, axes, kernel.shape[-1])
    image, (down, across) = padded(image, axes), (axis.dilation for axis in axes)
    batch, height, width, channels = image.shape
    rows, columns = -(-height // down), -(-width // across)
    image = padded(image, [Axis(high=rows * down - height), Axis(high=columns * across - width)])
    grids = image.reshape(batch * rows, down, columns, across, channels).transpose(1, 3, 0, 2, 4)
    y = _planar(grids.reshape(down * across * batch, rows, columns, channels), kernel, [Axis(a.taps) for a in axes])
    _, rows, columns, channels = y.shape
    y = y.reshape(down, across, batch * rows, columns, channels).transpose(2, 0, 3, 1, 4)
    return lax.slice(y.reshape(batch, rows * down, columns * across, channels), (0, 0, 0, 0), shape)


def _transposed(image: Array, kernel: Array, axes: Sequence[Axis]) -> Array:
    """Spacing out the input is what the gradient of a strided convolution does, with the kernel mirrored."""
    # That gradient pads both sides by taps - 1 if VALID; if SAME, by less, to give `spacing` outputs for each input.
    valid = [replace(axis, low=axis.taps - 1, high=max(axis.taps, axis.spacing) - 1) for axis in axes]
    trimmed = [max(axis.taps - axis.spacing, 0) for axis in axes]
    same = [replace(a, low=a.low - t // 2, high=a.high - (t - t // 2)) for a, t in zip(valid, trimmed, strict=True)]
    padding, given = ("SAME", same) if same == list(axes) else ("VALID", valid)
    shape = tuple(output_shape(image, given, kernel.shape[-1]))
    layout = {"strides": (1, *(axis.spacing for axis in axes), 1), "dilations": (1, 1, 1, 1), "data_format": "NHWC"}
    mirrored = lax.rev(kernel, (0, 1)).transpose(0, 1, 3, 2)
    y = native("Conv2DBackpropInput", shape, mirrored, image, shape=shape, dtype=image.dtype, padding=padding, **layout)
    return padded(y, [Axis(low=a.low - b.low, high=a.high - b.high) for a, b in zip(axes, given, strict=True)])


NUMBERS: dict[str, Rule] = {"conv_general_dilated": in_jax(_conv)}
