"""dot_general, as one matrix product between transposes and reshapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.sources.jax.lowering.dtypes import Refusal, held_as
from coldchain.sources.jax.lowering.interpreter import Rule
from coldchain.sources.jax.lowering.rules.base import Array, arange, column, in_jax, is_dynamic, native

EXACT_BYTE_PRODUCTS = 256  # this many products of two bytes add up exactly in a float32
LARGEST_BROADCAST = 1 << 22


def complex_product(product: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Any bilinear function, extended to complex numbers."""
    real = product(jnp.real(a), jnp.real(b)) - product(jnp.imag(a), jnp.imag(b))
    return lax.complex(real, product(jnp.real(a), jnp.imag(b)) + product(jnp.imag(a), jnp.real(b)))


def _arranged(lhs: Array, rhs: Array, *, dimension_numbers: Any, **params: Any) -> Array:
    """Either operand may come first. Rows end on the left, and attention as [batch, head, group x query, key]."""
    summed, batch = dimension_numbers
    operands = [lhs, rhs]
    free = [
        [axis for axis in range(x.ndim) if axis not in (*summed[side], *batch[side])] for side, x in enumerate(operands)
    ]
    if not all((*summed, *free)):
        return _dot_general(lhs, rhs, dimension_numbers=dimension_numbers, **params)
    right_flipped = max(summed[1]) > max(free[1])
    both_flipped = right_flipped and max(free[0]) > max(summed[0]) and bool(batch[0])
    left, right = (1, 0) if both_flipped or (right_flipped and len(free[1]) > len(free[0])) else (0, 1)
    x, rows = operands[left], free[left]
    if len(rows) == 2 and list(batch[left]) != list(range(len(batch[left]))):  # it is transposed in any case
        rows = sorted(rows, key=lambda axis: math.inf if is_dynamic(x.shape[axis]) else x.shape[axis])
    moved = dict(zip(free[left], rows, strict=True))
    x = x.transpose([moved.get(axis, axis) for axis in range(x.ndim)])
    numbers = (summed[left], summed[right]), (batch[left], batch[right])
    product = _dot_general(x, operands[right], dimension_numbers=numbers, **params)
    have = [*((left, axis) for axis in rows), *((right, axis) for axis in free[right])]
    count = len(batch[0])
    return product.transpose(*range(count), *(count + have.index(axis) for axis in sorted(have)))


def _dot_general(lhs: Array, rhs: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Array:
    dtype = preferred_element_type or jnp.result_type(lhs, rhs)
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    order = np.argsort(rhs_summed)  # the right side is most often a weight, which this leaves as it lies
    a, a_flipped, a_free = _as_matrices(lhs, lhs_batch, [lhs_summed[i] for i in order], summed_last=True)
    b, b_flipped, b_free = _as_matrices(rhs, rhs_batch, [rhs_summed[i] for i in order], summed_last=False)
    shape = (*(lhs.shape[axis] for axis in lhs_batch), *a_free, *b_free)
    if lhs.size == 0:
        return jnp.zeros(shape, dtype)

    def matmul(a: Array, b: Array) -> Array:
        result = (*a.shape[:-2], math.prod(a_free), math.prod(b_free))
        if a.ndim == 2:
            return native("MatMul", a, b, shape=result, transpose_a=a_flipped, transpose_b=b_flipped)
        return native("BatchMatMulV2", a, b, shape=result, adj_x=a_flipped, adj_y=b_flipped)

    if jnp.issubdtype(dtype, np.complexfloating):
        product = complex_product(matmul, a.astype(dtype), b.astype(dtype))
    elif jnp.issubdtype(dtype, np.integer):
        product = _integer_product(a.mT if a_flipped else a, b.mT if b_flipped else b, dtype)
    else:
        product = matmul(a.astype(np.float32), b.astype(np.float32))
    return product.astype(dtype).reshape(shape)


def _as_matrices(
    x: Array, batch: Sequence[int], summed: Sequence[int], summed_last: bool
) -> tuple[Array, bool, list[Any]]:
    """A stack of matrices, whether they are transposed (where that moves less data), and the free axes' sizes."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    rows, columns = (free, summed) if summed_last else (summed, free)
    flipped = bool(rows and columns) and max(rows) > max(columns)
    if flipped:
        rows, columns = columns, rows
    stacked = [[axis] for axis in batch] if len(batch) <= 2 else [batch]
    shape = [math.prod(x.shape[axis] for axis in group) for group in (*stacked, rows, columns)]
    return x.transpose(*batch, *rows, *columns).reshape(shape), flipped, [x.shape[axis] for axis in free]


def _integer_product(a: Array, b: Array, dtype: Any) -> Array:
    """The runtimes only multiply float matrices."""
    depth, total_type = a.shape[-1], np.dtype(held_as(dtype))
    if a.dtype.itemsize == b.dtype.itemsize == 1 and not is_dynamic(depth):
        a, b = a.astype(np.float32), b.astype(np.float32)
        spans = [slice(start, start + EXACT_BYTE_PRODUCTS) for start in range(0, depth, EXACT_BYTE_PRODUCTS)]
        pieces = [native("Cast", a[..., span] @ b[..., span, :], dtype=total_type) for span in spans]
        return sum(pieces[1:], pieces[0])
    a, b = a.astype(total_type), b.astype(total_type)
    terms = a.size * b.shape[-1]
    if not is_dynamic(terms) and terms <= LARGEST_BROADCAST:
        return lax.reduce_sum(column(a) * jnp.expand_dims(b, -3), [a.ndim - 1])

    def add_outer_product(total: Array, vectors: tuple[Array, Array]) -> tuple[Array, None]:
        return total + column(vectors[0]) * jnp.expand_dims(vectors[1], -2), None

    zeros = jnp.zeros((*a.shape[:-1], b.shape[-1]), total_type)
    return lax.scan(add_outer_product, zeros, (jnp.moveaxis(a, -1, 0), jnp.moveaxis(b, -2, 0)))[0]


def _ragged_dot(lhs: Array, rhs: Array, sizes: Array, *, ragged_dot_dimension_numbers: Any, **params: Any) -> Array:
    """Each run of rows is multiplied by its own matrix. As on a CPU, all are computed and one is kept."""
    numbers = ragged_dot_dimension_numbers
    axes = (*numbers.dot_dimension_numbers[0], numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions)
    if (lhs.ndim, rhs.ndim, sizes.ndim) != (2, 3, 1) or list(map(list, axes)) != [[1], [1], [0], [0]]:
        raise Refusal("only the form of jax.lax.ragged_dot is supported")
    ends, rows = jnp.cumsum(sizes), arange(lhs.shape[0])[:, None]
    products = jnp.einsum("mk,gkn->mgn", lhs, rhs, preferred_element_type=params["preferred_element_type"])
    return lax.reduce_sum(jnp.where(((rows >= ends - sizes) & (rows < ends))[..., None], products, 0), [1])


NUMBERS: dict[str, Rule] = {"dot_general": in_jax(_arranged), "ragged_dot_general": in_jax(_ragged_dot)}
