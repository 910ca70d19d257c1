"""Two ways to write a rule: as one op, or in simpler JAX, with `native` for the ops that JAX has no word for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering import compat, dtypes
from coldchain.sources.jax.lowering.dtypes import Lowered
from coldchain.sources.jax.lowering.interpreter import Rule, Site

Array = Any
"""A JAX tracer."""

Shape = Sequence[compat.Dimension]

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def op(name: str) -> Rule:
    return lambda site, *operands, **_: ops.elementwise(name, *operands)


def identity(site: Site, *operands: Lowered, **_: Any) -> list[Lowered]:
    return list(operands)


def in_jax(function: Callable[..., Any]) -> Rule:
    """A rule that traces `function(*operands, **params)` and lowers the trace."""
    return lambda site, *operands, **params: traced(site, function, operands, params)


def formula(function: Callable[..., Any]) -> Rule:
    """Like `in_jax`, for a function that needs none of the primitive's parameters."""
    return lambda site, *operands, **_: traced(site, function, operands, {})


def traced(site: Site, function: Callable[..., Any], operands: Sequence[Lowered], params: dict[str, Any]) -> list[Any]:
    types = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in site.operands)
    context = site.step.equation.ctx
    key = (function, types, repr(context), *((name, _hashable(param)) for name, param in params.items()))
    traces = site.interpreter.traces
    if key not in traces:
        wide = any(str(slot.aval.dtype) in ("int64", "float64") for slot in (*site.step.operands, *site.step.results))
        with (
            context.manager,
            jax.enable_x64(wide or jax.config.jax_enable_x64),  # a model may enable it for a few lines only
            compat.trusting_sizes(),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            traces[key] = jax.make_jaxpr(lambda *arrays: function(*arrays, **params))(*types)
    return site.run(traces[key], operands)


def _hashable(param: Any) -> Any:
    try:
        hash(param)
    except TypeError:
        return object()
    return param


native_p = core.Primitive("coldchain_op")
native_p.def_abstract_eval(
    lambda x, *_, op, shape, dtype, attrs: jax.core.ShapedArray(shape, x.dtype if dtype is None else dtype)
)
vector_p = core.Primitive("coldchain_vector")
vector_p.def_abstract_eval(lambda *, sizes: jax.core.ShapedArray((len(sizes),), np.int32))


def native(op: str, *operands: Array, shape: Shape | None = None, dtype: Any = None, **attrs: Any) -> Array:
    """A TensorFlow op inside a JAX function. A tuple among the operands is a vector of sizes.

    The result has the first operand's type and the operands' common shape, unless told otherwise.
    """
    arrays = [vector_p.bind(sizes=operand) if isinstance(operand, tuple) else operand for operand in operands]
    shape = jnp.broadcast_shapes(*map(jnp.shape, arrays)) if shape is None else tuple(shape)
    return native_p.bind(*arrays, op=op, shape=shape, dtype=dtype, attrs=tuple(attrs.items()))


def _native(site: Site, *operands: Value, op: str, attrs: Sequence[tuple[str, Any]], **_: Any) -> Value:
    listed = {name: list(attr) if isinstance(attr, tuple) else attr for name, attr in attrs}
    return ops.emit(op, operands, dtypes.held_as(site.result.dtype), dtypes.fixed_shape(site.result), **listed)


def take(x: Array, indices: Array, axis: int = 0) -> Array:
    """Every index must be in range."""
    shape = (*x.shape[:axis], *jnp.shape(indices), *x.shape[axis + 1 :])
    return native("GatherV2", x, indices, np.int32(axis), shape=shape)


def arange(size: compat.Dimension) -> Array:
    return lax.iota(np.int32, size)


def int32(size: compat.Dimension) -> Array:
    return jnp.asarray(size, np.int32) if is_dynamic(size) else np.int32(size)


def held(x: Array) -> Array:
    """An integer or boolean, in the type that the graph holds it in."""
    return x if x.dtype == np.int64 else x.astype(np.int32)


def is_dynamic(*sizes: compat.Dimension) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def column(x: Array) -> Array:
    """`x[..., None]`, which with a dynamic size would come back as `max(size, 0)` and match nothing."""
    return lax.expand_dims(x, [x.ndim])


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return vector.reshape([vector.size if index == axis else 1 for index in range(rank)])


def replaced(shape: Shape, axis: int, *sizes: compat.Dimension) -> tuple[compat.Dimension, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def lowest(dtype: Any) -> Any:
    if dtype == np.bool_:
        return np.False_
    return np.array(-np.inf if jnp.issubdtype(dtype, np.floating) else np.iinfo(dtype).min, dtype)


def highest(dtype: Any) -> Any:
    if dtype == np.bool_:
        return np.True_
    return np.array(np.inf if jnp.issubdtype(dtype, np.floating) else np.iinfo(dtype).max, dtype)


def elementwise_function(jaxpr: compat.Jaxpr, consts: Sequence[Any] = ()) -> Callable[..., list[Array]]:
    """A jaxpr over scalars, as a function of arrays of one shape."""
    function = compat.as_function(core.ClosedJaxpr(jaxpr, consts) if consts else jaxpr)

    def apply(*arrays: Array) -> list[Array]:
        return [y.reshape(arrays[0].shape) for y in jax.vmap(function)(*(x.ravel() for x in arrays))]

    return apply


PART_BY_PART: dict[str, Rule] = {native_p.name: _native}
RULES: dict[str, Rule] = {vector_p.name: lambda site, sizes: ops.vector(site.sizes(sizes))}
