"""Library functions that JAX spells out at length, and that the runtimes have as one op."""

from typing import Any

import jax

from coldchain.sources.jax.lowering import compat

LARGEST_FACTOR = 12  # its window then has the 25 taps that XNNPACK has a fast kernel for


def recognized(equation: Any) -> str | None:
    """The name of the rule that lowers this call whole."""
    if equation.primitive.name != "jit" or equation.params["name"] != "_resize" or len(equation.invars) != 1:
        return None
    image, result = equation.invars[0].aval, equation.outvars[0].aval
    if image.dtype != "float32" or image.ndim != 4 or image.shape[::3] != result.shape[::3]:
        return None
    if all(map(_grows, image.shape[1:3], result.shape[1:3])):
        return "coldchain_resize_bilinear" if _is_bilinear(equation, smoothing=(True, False)) else None
    # JAX smooths what it shrinks, and TensorFlow does not.
    shrinks = isinstance(image.shape[3], int) and all(map(_divides, image.shape[1:3], result.shape[1:3]))
    return "coldchain_shrink_bilinear" if shrinks and _is_bilinear(equation, smoothing=(True,)) else None


def _is_bilinear(equation: Any, smoothing: tuple[bool, ...]) -> bool:
    """A trace does not record the method, so the call is compared with a bilinear one."""
    image, shape = equation.invars[0].aval, equation.outvars[0].aval.shape
    calls = jax.make_jaxpr(lambda x: [jax.image.resize(x, shape, "linear", smooth) for smooth in smoothing])
    return _outline(equation) in map(_outline, calls(image).eqns)


def _divides(old: compat.Dimension, new: compat.Dimension) -> bool:
    return isinstance(old, int) and isinstance(new, int) and 0 < new <= old <= LARGEST_FACTOR * new and not old % new


def _grows(old: compat.Dimension, new: compat.Dimension) -> bool:
    try:
        return bool(new >= old > 0)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def _outline(call: Any) -> list[tuple[str, list[str]]]:
    return [
        (equation.primitive.name, [str(getattr(atom, "val", atom.aval.shape)) for atom in equation.invars])
        for equation in call.params["jaxpr"].eqns
    ]
