"""Sorting and top-k, on the runtimes' stable TopKV2, which must never see a NaN."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from coldchain.graph import ops
from coldchain.graph.ir import Node, Value
from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.arithmetic import has_minus
from coldchain.sources.jax.lowering.rules.base import Array, arange, column, in_jax, int32, take
from coldchain.sources.jax.lowering.rules.integers import ordered

largest_p = core.Primitive("coldchain_largest")
largest_p.def_abstract_eval(lambda x, *, k: jax.core.ShapedArray((*x.shape[:-1], k), np.int32))


def _largest(site: Site, x: Value, *, k: compat.Dimension) -> Value:
    """The positions of the k largest in each row."""
    count = site.sizes([k])
    shape = (*x.shape[:-1], *ops.shape_from(count))
    return Node("TopKV2", [x, ops.scalar(*count)], [(x.dtype, shape), ("int32", shape)], {"sorted": True}).outputs[1]


def ranking(x: Array, k: compat.Dimension, descending: bool) -> Array:
    """The first k positions of each row in stable order, with NaN above infinity."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return largest_p.bind(ordered(x) if descending else ~ordered(x), k=k)
    # NaNs are ranked as infinities. A second ranking tells those two apart, and they take the same places in both.
    nans = jnp.isnan(x)
    plain = jnp.where(nans, np.inf, x)
    beyond = (plain == np.inf).astype(np.float32) + nans.astype(np.float32)
    by_value, by_class = (largest_p.bind(key if descending else -key, k=k) for key in (plain, beyond))
    return jnp.where(_picked(beyond, by_class) > 0, by_class, by_value)


def _picked(rows: Array, positions: Array) -> Array:
    if rows.shape[0] != 1:
        positions += column(arange(rows.shape[0]) * int32(rows.shape[1]))
    return take(rows.ravel(), positions)


def _as_rows(x: Array, axis: int) -> Array:
    x = jnp.moveaxis(x, axis, -1)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _from_rows(rows: Array, like: Array, axis: int) -> Array:
    return jnp.moveaxis(rows.reshape(*jnp.moveaxis(like, axis, -1).shape[:-1], rows.shape[1]), -1, axis)


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """One stable pass for each key, the least significant first."""
    rows = [_as_rows(x, dimension) for x in operands]
    keys = [part for key in rows[:num_keys] for part in ((key.real, key.imag) if jnp.iscomplexobj(key) else (key,))]
    size = rows[0].shape[1]
    order = ranking(keys.pop(), size, descending=False)
    for key in reversed(keys):
        order = _picked(order, ranking(_picked(key, order), size, descending=False))
    return [_from_rows(_picked(x, order), operands[0], dimension) for x in rows]


def _top_k(x: Array, *, k: compat.Dimension, axis: int, descending: bool = True, **_: Any) -> list[Array]:
    key = rows = _as_rows(x, axis)
    if jnp.issubdtype(x.dtype, np.floating):  # unlike a sort, this puts -0 below 0
        key = jnp.where((rows == 0) & has_minus(rows), -np.finfo(np.float32).tiny, rows)
    order = ranking(key, k, descending)
    return [_from_rows(result, x, axis) for result in (_picked(rows, order), order)]


def _approx_top_k(site: Site, x: Value, *, reduction_dimension: int, is_max_k: bool, **_: Any) -> Any:
    """Exact, as it is on a CPU."""
    axis = reduction_dimension % x.rank
    return in_jax(_top_k)(site, x, k=site.result.shape[axis], axis=axis, descending=is_max_k)


RULES: dict[str, Rule] = {"approx_top_k": _approx_top_k, "top_k": in_jax(_top_k), largest_p.name: _largest}
ANY_TYPE: dict[str, Rule] = {"sort": in_jax(_sort)}
