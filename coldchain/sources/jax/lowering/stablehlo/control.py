"""The ops that hold code of their own: loops, branches, reductions, sorts and scatters."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxlib.mlir.dialects import stablehlo

from coldchain.core.errors import UnsupportedError
from coldchain.sources.jax.lowering.stablehlo.rules import Op, Rule, index_vectors
from coldchain.sources.jax.lowering.stablehlo.sizes import Known, as_arrays

MONOIDS = {"add": lax.add, "multiply": lax.mul, "maximum": lax.max, "minimum": lax.min}
MONOIDS |= {"and": lax.bitwise_and, "or": lax.bitwise_or}
RUNNING = {lax.add: lax.cumsum, lax.mul: lax.cumprod, lax.max: lax.cummax, lax.min: lax.cummin}
SCATTERS = {lax.add: lax.scatter_add, lax.mul: lax.scatter_mul, lax.max: lax.scatter_max, lax.min: lax.scatter_min}
SCATTERS |= {lax.sub: lax.scatter_sub, lax.bitwise_or: lax.scatter_max, lax.bitwise_and: lax.scatter_min}


def _operations(region: Any) -> list[Any]:
    return [view.operation for view in region.blocks[0].operations]


def _while(op: Op) -> list[Any]:
    """What the body hands on as it came stays outside the loop, so that sizes stay known and weights stay weights."""
    cond, body = op.operation.regions
    pairs = zip(body.blocks[0].arguments, _operations(body)[-1].operands, strict=True)
    carried = [at for at, (argument, result) in enumerate(pairs) if argument != result]

    def whole(state: Sequence[Any]) -> list[Any]:
        changed = dict(zip(carried, state, strict=True))
        return [changed.get(at, value) for at, value in enumerate(op.values)]

    def step(state: Sequence[Any]) -> list[Any]:
        results = op.frame.within(body, whole(state))
        return as_arrays([results[at] for at in carried])

    start = [op.array(at) for at in carried]
    return whole(lax.while_loop(lambda state: as_arrays(op.frame.within(cond, whole(state)))[0], step, start))


def _case(op: Op) -> list[Any]:
    """An index out of range takes the last branch."""
    regions, (index,) = list(op.operation.regions), op.values
    if op.name == "if":
        regions.reverse()
    if isinstance(index, Known) and not index.is_symbolic:
        return op.frame.within(regions[at if 0 <= (at := int(index.items[()])) < len(regions) else -1], [])
    branches = [lambda region=region: as_arrays(op.frame.within(region, [])) for region in regions]
    chosen = lax.convert_element_type(op.array(0), np.int32)
    if op.name == "case" and not op.maker(0, "clamp", "convert"):
        chosen = lax.select(chosen < 0, np.int32(len(regions)), chosen)
    return list(lax.switch(chosen, branches))


def _monoid(region: Any) -> Callable[..., Any] | None:
    """The JAX function that a region is, if it is a single op on its two arguments."""
    *operations, _ = _operations(region)
    if len(operations) != 1 or list(operations[0].operands) != list(region.blocks[0].arguments):
        return None
    name = operations[0].name.removeprefix("stablehlo.")
    return lax.sub if name == "subtract" else MONOIDS.get(name)


def _as_function(op: Op, region: Any) -> Callable[..., Any]:
    return lambda earlier, later: as_arrays(op.frame.within(region, [*earlier, *later]))


def _reduce(op: Op) -> Any:
    count, region, axes = len(op.values) // 2, op.operation.regions[0], op["dimensions"]
    arrays, initial = op.arrays(count), op.arrays()[count:]
    if count == 1 and (monoid := _monoid(region)):
        return lax.reduce(arrays[0], initial[0], monoid, axes)
    if extreme := _arg_extreme(op):
        value, position = extreme
        return [value(arrays[0], axes), position(arrays[0], axes[0], arrays[1].dtype)]
    return lax.reduce(arrays, initial, _as_function(op, region), axes)


def _arg_extreme(op: Op) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """JAX's argmax and argmin: the first NaN, or else the first of the extremes."""
    if len(op.values) != 4 or not (counter := op.maker(1, "iota", "dynamic_iota")):
        return None
    steps = _operations(op.operation.regions[0])[:-1]
    spelled = " ".join(_direction(step) or step.name.removeprefix("stablehlo.") for step in steps)
    extremes = {"GT": (lax.reduce_max, lax.argmax), "LT": (lax.reduce_min, lax.argmin)}
    is_jax = spelled[2:] == " NE or EQ LT and or select select" and op["dimensions"] == [counter["iota_dimension"]]
    return extremes.get(spelled[:2]) if is_jax else None


def _direction(operation: Any) -> str | None:
    if operation.name != "stablehlo.compare":
        return None
    return str(stablehlo.ComparisonDirectionAttr(operation.attributes["comparison_direction"]).value)


def _windows(op: Op, region: Any, count: int, settings: Sequence[Any]) -> Any:
    taps, strides, spacings, dilations, padding = settings
    arrays, initial = op.arrays(count), op.arrays(2 * count)[count:]
    padding = [tuple(pair) for pair in padding]
    if count > 1 or not (monoid := _monoid(region)):
        function = _as_function(op, region)
        return lax.reduce_window(arrays, initial, function, taps, strides, padding, spacings, dilations)
    moving = [axis for axis, size in enumerate(taps) if size != 1 or padding[axis] != (0, 0)]
    if len(moving) == 1 and monoid in RUNNING and {*strides, *spacings, *dilations} == {1}:
        (axis,), size = moving, arrays[0].shape[moving[0]]
        if taps[axis] == size and padding[axis] in ((size - 1, 0), (0, size - 1)):
            return RUNNING[monoid](arrays[0], axis, reverse=padding[axis][1] != 0)
    return lax.reduce_window(arrays[0], initial[0], monoid, taps, strides, padding, spacings, dilations)


def _reduce_window(op: Op) -> Any:
    ones = [1] * len(op["window_dimensions"])
    settings = [
        op.get(name, ones) for name in ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    ]
    padding = op.get("padding", [(0, 0)] * len(ones))
    return _windows(op, op.operation.regions[0], len(op.values) // 2, [*settings, padding])


def _dynamic_reduce_window(op: Op) -> Any:
    region = op.frame.functions[op["called_computations"][0]].regions[0]
    return _windows(op, region, len(op.operation.results), [op.sizes(at) for at in range(-5, 0)])


def _select_and_scatter(op: Op) -> Any:
    """The gradient of a max or min pool."""
    x, source, _ = op.arrays()
    select, scatter = op.operation.regions
    direction = _direction(_operations(select)[0])
    if direction not in ("GE", "LE") or _monoid(scatter) is not lax.add:
        raise UnsupportedError("The exported program has a select_and_scatter that is not the gradient of a pool.")
    monoid, neutral = (lax.max, -np.inf) if direction == "GE" else (lax.min, np.inf)
    padding = [tuple(pair) for pair in op.get("padding", [(0, 0)] * x.ndim)]
    window = op["window_dimensions"], op.get("window_strides", [1] * x.ndim), padding
    return jax.vjp(lambda x: lax.reduce_window(x, np.array(neutral, x.dtype), monoid, *window), x)[1](source)


def _sort(op: Op) -> Any:
    """JAX sorts upwards by its first few operands, and its comparator mentions only those."""
    region = op.operation.regions[0]
    keys = sum(any(True for _ in argument.uses) for argument in list(region.blocks[0].arguments)[::2])
    if {_direction(step) for step in _operations(region)} - {None, "EQ", "NE"} != {"LT"}:
        raise UnsupportedError("The exported program sorts in an order that JAX's own sort does not have.")
    return lax.sort(op.arrays(), op.get("dimension", -1), is_stable=True, num_keys=keys)


def _scatter(op: Op) -> Any:
    region, n = op.operation.regions[0], stablehlo.ScatterDimensionNumbers(op["scatter_dimension_numbers"])
    *steps, end = _operations(region)
    overwrites = not steps and list(end.operands) == [region.blocks[0].arguments[1]]
    scatter = lax.scatter if overwrites else SCATTERS.get(_monoid(region))
    if scatter is None or len(op.values) != 3:
        raise UnsupportedError(
            "The exported program scatters with a function other than set, add, multiply, min or max."
        )
    fields = (n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims)
    numbers = lax.ScatterDimensionNumbers(
        *map(tuple, (*fields, n.input_batching_dims, n.scatter_indices_batching_dims))
    )
    x, indices, updates = op.arrays()
    indices = index_vectors(indices, n.index_vector_dim)
    return scatter(x, indices, updates, numbers, unique_indices=op.get("unique_indices", False), mode="drop")


RULES: dict[str, Rule] = {
    "while": _while,
    "case": _case,
    "if": _case,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "@stablehlo.dynamic_reduce_window": _dynamic_reduce_window,
    "select_and_scatter": _select_and_scatter,
    "sort": _sort,
    "scatter": _scatter,
}
