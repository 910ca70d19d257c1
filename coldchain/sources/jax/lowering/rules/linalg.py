"""Factorizations and solvers, as loops over columns. They suit the small matrices that models hold."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from coldchain.sources.jax.lowering.dtypes import Refusal
from coldchain.sources.jax.lowering.interpreter import Rule
from coldchain.sources.jax.lowering.rules.base import Array, arange, formula, in_jax, take


def _on_stacks(function: Callable[..., Any]) -> Rule:
    """`function` sees exactly one batch axis."""

    def apply(*matrices: Array, **params: Any) -> list[Array]:
        batch = matrices[0].shape[:-2]
        results = function(*(x.reshape(math.prod(batch), *x.shape[-2:]) for x in matrices), **params)
        return [y.reshape((*batch, *y.shape[1:])) for y in results]

    return in_jax(apply)


def _for_each(count: Any, step: Callable[[Array, Any], Any], state: Any) -> Any:
    return lax.scan(lambda state, index: (step(index, state), None), state, arange(count))[0]


def _row(x: Array, index: Array) -> Array:
    return take(x, index[None], 1)


def _column(x: Array, index: Array) -> Array:
    return take(x, index[None], 2)


def _cholesky(a: Array) -> list[Array]:
    index = arange(a.shape[1])
    rows = index[:, None]

    def step(j: Array, factor: Array) -> Array:
        column = _column(a, j) - factor @ _row(factor, j).mT
        return jnp.where((index == j) & (rows >= j), column / jnp.sqrt(_row(column, j)), factor)

    factor = _for_each(a.shape[1], step, jnp.zeros_like(a))
    failed = jnp.isnan(factor).any((1, 2), keepdims=True)
    return [jnp.where(failed, np.nan, jnp.where(rows >= index, factor, a))]  # LAPACK leaves the upper half


def _triangular_solve(a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, **params: Any) -> Any:
    if transpose_a == left_side:  # x a = b is aᵀ xᵀ = bᵀ
        a, lower = a.mT, not lower
    size = a.shape[1]
    rows = arange(size)[:, None]

    def step(count: Array, x: Array) -> Array:
        j = count if lower else size - 1 - count
        column = _column(a, j)
        solved = _row(x, j) if params["unit_diagonal"] else _row(x, j) / _row(column, j)
        return jnp.where(rows == j, solved, jnp.where(rows > j if lower else rows < j, x - column * solved, x))

    x = _for_each(size, step, b if left_side else b.mT)
    return [x if left_side else x.mT]


def _swapped(x: Array, j: Array, other: Array) -> Array:
    """Each matrix with its row j and its row `other` exchanged."""
    rows, other = arange(x.shape[1])[:, None], other[:, None, None]
    moved_up = jnp.where(rows == other, x, 0).sum(1, keepdims=True, dtype=x.dtype)
    return jnp.where(rows == j, moved_up, jnp.where(rows == other, _row(x, j), x))


def _lu(a: Array) -> list[Array]:
    batch, height, width = a.shape
    count = min(height, width)
    rows, columns = arange(height)[:, None], arange(width)

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = state
        pivot = lax.argmax(jnp.where(rows >= j, abs(_column(a, j)), -1)[..., 0], 1, np.int32)
        a = _swapped(a, j, pivot)
        column = _column(a, j)
        ratios = column / jnp.where(_row(column, j) == 0, 1, _row(column, j))
        below = jnp.where(columns == j, ratios, jnp.where(columns > j, a - ratios * _row(a, j), a))
        return jnp.where(rows > j, below, a), jnp.where(arange(count) == j, pivot[:, None], pivots)

    a, pivots = _for_each(count, step, (a, jnp.zeros((batch, count), np.int32)))
    return [a, pivots, _permutation(pivots, permutation_size=height)]


def _permutation(pivots: Array, *, permutation_size: int) -> Array:
    flat = pivots.reshape(math.prod(pivots.shape[:-1]), pivots.shape[-1])
    order = lax.broadcasted_iota(np.int32, (flat.shape[0], permutation_size, 1), 1)
    order = _for_each(flat.shape[1], lambda j, order: _swapped(order, j, take(flat, j, 1)), order)
    return order.reshape(*pivots.shape[:-1], permutation_size)


def _qr(a: Array, *, full_matrices: bool, pivoting: bool, **_: Any) -> list[Array]:
    """Householder's reflections, with LAPACK's signs."""
    if pivoting:
        raise Refusal("pivoting is not supported")
    batch, height, width = a.shape
    rows = arange(height)[:, None]

    def step(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        q, r = state
        column = _column(r, j)
        head, tail = _row(column, j), jnp.where(rows > j, column, 0)
        rest = lax.square(tail).sum(1, keepdims=True)
        target = jnp.sqrt(head * head + rest) * jnp.where(head < 0, 1, -1)
        normal = jnp.where(rows == j, 1, tail / jnp.where(rest == 0, 1, head - target))
        scaled = normal * jnp.where(rest == 0, 0, (target - head) / target)
        return q - (q @ normal) * scaled.mT, r - scaled * (normal.mT @ r)

    identity = jnp.broadcast_to(jnp.eye(height, dtype=a.dtype), (batch, height, height))
    q, r = _for_each(min(height, width), step, (identity, a))
    kept = height if full_matrices else min(height, width)
    return [q[:, :, :kept], jnp.triu(r[:, :kept])]


def _tridiagonal_solve(below: Array, diagonal: Array, above: Array, b: Array) -> Array:
    size = diagonal.shape[-1]
    bands = zip((below, diagonal, above), (-1, 0, 1), strict=True)
    matrix = sum(band[..., None] * jnp.eye(size, k=offset, dtype=b.dtype) for band, offset in bands)
    return jnp.linalg.solve(matrix, b)


FLOAT: dict[str, Rule] = {
    "cholesky": _on_stacks(_cholesky),
    "lu": _on_stacks(_lu),
    "qr": _on_stacks(_qr),
    "triangular_solve": _on_stacks(_triangular_solve),
    "tridiagonal_solve": formula(_tridiagonal_solve),
}

INTEGER: dict[str, Rule] = {"lu_pivots_to_permutation": in_jax(_permutation)}
