"""Examples that coldchain makes itself: random ones, other sizes of a given one, and a probe for dead models."""

import numpy as np

from coldchain.core.errors import ColdchainError
from coldchain.core.records import TensorSpec
from coldchain.sources.sizes import Sizes, shape_at
from coldchain.store.arrays import Array, Arrays


def random(entry: str, inputs: dict[str, TensorSpec], sizes: Sizes, seed: int) -> Arrays:
    generator = np.random.default_rng(seed)
    arrays = {}
    for name, spec in inputs.items():
        if spec.shape is None or not spec.dtype.startswith(("float", "complex")):
            what = "of unknown rank" if spec.shape is None else spec.dtype
            raise ColdchainError(
                f"The input {name!r} of {entry} is {what}, and random values would not be valid for it. "
                f"Give real examples: save them with numpy.savez('examples.npz', {name}=...), and set `examples`."
            )
        parts = generator.standard_normal((2, *shape_at(spec, sizes)), np.float32)
        arrays[name] = np.asarray(parts[0] + 1j * parts[1] if "complex" in spec.dtype else parts[0], spec.dtype)
    return arrays


def resized(arrays: Arrays, inputs: dict[str, TensorSpec], sizes: Sizes) -> Arrays:
    """Cropped where a dimension shrinks, and repeated where it grows."""
    result = dict(arrays)
    for name, spec in inputs.items():
        for axis, size in enumerate(shape_at(spec, sizes)):
            if size != result[name].shape[axis]:
                result[name] = result[name].take(np.arange(size), axis, mode="wrap")
    return result


def probe(arrays: Arrays) -> Arrays:
    """Clearly other values from the same range, so that token ids stay ids and masks stay masks."""
    generator = np.random.default_rng(0)
    varied = {name: _within_range(array, generator) for name, array in arrays.items()}
    if any(not np.array_equal(varied[name], array) for name, array in arrays.items()):
        return varied
    return {name: _another(array) for name, array in arrays.items()}


def _within_range(array: Array, generator: np.random.Generator) -> Array:
    if array.dtype.kind != "f":
        return np.roll(array.reshape(-1)[::-1], 1 if array.size > 2 else 0).reshape(array.shape)
    finite = array[np.isfinite(array)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    noise = generator.uniform(low, high if high > low else low + 1, array.shape)
    return np.where(np.isfinite(array), noise, array).astype(array.dtype)


def _another(array: Array) -> Array:
    """For an array that is the same in any order. Text has no safe neighbour but the empty string."""
    if array.dtype == object:
        return np.full(array.shape, b"", object)
    return np.asarray(np.where(array.real > 0, array.astype(np.result_type(array, np.int8)) - 1, 1), array.dtype)
