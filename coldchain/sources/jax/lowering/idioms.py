"""Library functions that JAX spells out at length, and that the runtimes have as one op."""

from typing import Any

import jax

from coldchain.sources.jax.lowering import compat


def recognized(equation: Any) -> str | None:
    """The name of the rule that lowers this call whole."""
    is_resize = equation.primitive.name == "jit" and equation.params["name"] == "_resize"
    return "coldchain_resize_bilinear" if is_resize and _enlarges_bilinearly(equation) else None


def _enlarges_bilinearly(equation: Any) -> bool:
    """A trace does not record the method, so the call is compared with a bilinear one."""
    if len(equation.invars) != 1:
        return False
    image, result = equation.invars[0].aval, equation.outvars[0].aval
    if image.dtype != "float32" or image.ndim != 4 or image.shape[::3] != result.shape[::3]:
        return False
    if not all(map(_grows, image.shape[1:3], result.shape[1:3])):
        return False  # JAX smooths what it shrinks, and TensorFlow does not
    both = jax.make_jaxpr(lambda x: [jax.image.resize(x, result.shape, "linear", smooth) for smooth in (True, False)])
    return _outline(equation) in map(_outline, both(image).eqns)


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
