"""Library functions that JAX spells out at length, and that the runtimes have as one op."""

from functools import lru_cache, partial
from typing import Any

import jax

from coldchain.sources.jax.lowering import compat

LARGEST_FACTOR = 12  # its window then has the 25 taps that XNNPACK has a fast kernel for


def recognized(equation: Any) -> str | None:
    """The name of the rule that lowers this call whole."""
    is_resize = equation.primitive.name == "jit" and equation.params["name"] == "_resize" and len(equation.invars) == 1
    return _resizing(equation.params["jaxpr"]) if is_resize else None


@lru_cache(maxsize=256)
def _resizing(call: compat.Jaxpr) -> str | None:
    (image,), (result,) = call.in_avals, call.out_avals
    if image.dtype != "float32" or image.ndim != 4 or image.shape[::3] != result.shape[::3]:
        return None
    if all(map(_grows, image.shape[1:3], result.shape[1:3])):
        return "coldchain_resize_bilinear" if _is_bilinear(call, smoothing=(True, False)) else None
    # JAX smooths what it shrinks, and TensorFlow does not.
    shrinks = isinstance(image.shape[3], int) and all(map(_divides, image.shape[1:3], result.shape[1:3]))
    return "coldchain_shrink_bilinear" if shrinks and _is_bilinear(call, smoothing=(True,)) else None


def _is_bilinear(call: compat.Jaxpr, smoothing: tuple[bool, ...]) -> bool:
    """A trace does not record the method, so the call is compared with a bilinear one."""
    image, shape = call.in_avals[0], call.out_avals[0].shape
    traces = (
        jax.make_jaxpr(partial(jax.image.resize, shape=shape, method="linear", antialias=smooth))
        for smooth in smoothing
    )
    return any(_outline(call) == _outline(each.params["jaxpr"]) for trace in traces for each in trace(image).eqns)


def _divides(old: compat.Dimension, new: compat.Dimension) -> bool:
    return isinstance(old, int) and isinstance(new, int) and 0 < new <= old <= LARGEST_FACTOR * new and not old % new


def _grows(old: compat.Dimension, new: compat.Dimension) -> bool:
    try:
        return bool(new >= old > 0)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def _outline(call: compat.Jaxpr) -> list[tuple[str, list[str]]]:
    return [
        (equation.primitive.name, [str(getattr(atom, "val", atom.aval.shape)) for atom in equation.invars])
        for equation in call.eqns
    ]
