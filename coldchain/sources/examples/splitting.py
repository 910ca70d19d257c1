"""Cut given arrays into single calls of the model, checking their shapes and types."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from coldchain.core.records import Signature, TensorSpec
from coldchain.sources import npy, sizes
from coldchain.sources.examples.reading import ExampleError, Given, Rows, damaged
from coldchain.store.arrays import Array, Arrays

FEWEST_ROWS, MOST_ROWS, PIECES = 4, 32, 8


def batch_dimension(signature: Signature) -> str | None:
    """The dynamic dimension that is the first axis of every output, and only ever a first axis."""
    shapes = [spec.shape or () for spec in (*signature.inputs.values(), *signature.outputs.values())]
    firsts = {spec.shape[0] if spec.shape else None for spec in signature.outputs.values()}
    word = firsts.pop() if len(firsts) == 1 else None
    is_input = word in sizes.dimensions(signature.inputs.values())
    return word if isinstance(word, str) and is_input and not any(word in shape[1:] for shape in shapes) else None


def sizes_in(given: Given, inputs: dict[str, TensorSpec]) -> sizes.Sizes:
    found: sizes.Sizes = {}
    for name, spec in inputs.items():
        _count(given, name, spec)
        shape = given.arrays[name].shape
        for word, size in zip(reversed(spec.shape or ()), reversed(shape), strict=False):
            if isinstance(word, str) and found.setdefault(word, size) != size:
                raise ExampleError(
                    f"{given.place}: the dimension {word} is {size} in {name!r} but {found[word]} elsewhere. "
                    "Make the sizes equal, or give these axes different words in `inputs`."
                )
    return found


def split(
    given: Given, inputs: dict[str, TensorSpec], batch: str | None, constraints: Sequence[str]
) -> Iterator[tuple[Arrays, Array | None]]:
    """Each call's inputs and labels. An input that holds one example serves every call."""
    found = sizes_in(given, inputs)
    counts = {name: _count(given, name, spec) for name, spec in inputs.items()}
    count = max(counts.values(), default=1)
    if set(counts.values()) - {1, count}:
        held = ", ".join(f"{number} for {name!r}" for name, number in counts.items())
        raise ExampleError(f"{given.place} holds different numbers of examples: {held}. Give each input as many.")
    cut = {name for name in inputs if counts[name] > 1}
    total, edges = count, list(range(count + 1))
    if batch and not cut and not any(given.arrays[name].shape[:1] == (1,) for name in _led_by(batch, inputs)):
        cut, total = _led_by(batch, inputs), found[batch]
        edges = _edges(total, lambda rows: not sizes.broken(constraints, found | {batch: rows}))
        found[batch] = edges[1]
    if unmet := sizes.broken(constraints, found):
        at = ", ".join(f"{word} = {found[word]}" for word in sorted(sizes.words(unmet[0])))
        raise ExampleError(f"{given.place} has {at}, but the model needs `{unmet[0]}`. Crop or pad the examples.")
    if given.labels is not None and total > 1 and (not given.labels.shape or given.labels.shape[0] % total):
        raise ExampleError(
            f"{given.place}: labels of shape {list(given.labels.shape)} do not fit its {total} examples."
        )

    def part(rows: Rows, begin: int, end: int) -> Array:
        return _read(given, rows, slice(begin * rows.shape[0] // total, end * rows.shape[0] // total))

    def fitted(name: str, array: Array) -> Array:
        is_stacked = (shape := inputs[name].shape) is not None and array.ndim > len(shape)
        return _cast(given.place, name, array.reshape(array.shape[1:]) if is_stacked else array, inputs[name].dtype)

    shared = {name: fitted(name, _read(given, given.arrays[name])) for name in inputs.keys() - cut}
    for begin, end in pairwise(edges):
        own = {name: fitted(name, part(given.arrays[name], begin, end)) for name in cut}
        labels = given.labels
        if labels is not None:
            labels = np.atleast_1d(part(labels, begin, end) if total > 1 else _read(given, labels))
        yield {name: own[name] if name in cut else shared[name] for name in inputs}, labels


def _led_by(batch: str, inputs: dict[str, TensorSpec]) -> set[str]:
    return {name for name, spec in inputs.items() if spec.shape and spec.shape[0] == batch}


def _edges(rows: int, is_allowed: Callable[[int], bool]) -> list[int]:
    """Where to cut a batch: evenly, or else into the most nearly right pieces that the constraints allow."""
    pieces = max(math.ceil(rows / MOST_ROWS), min(PIECES, rows // FEWEST_ROWS), 1)
    if is_allowed(rows // pieces) and is_allowed(math.ceil(rows / pieces)):
        return [rows * piece // pieces for piece in range(pieces + 1)]
    for size in sorted(range(1, min(rows, sizes.FARTHEST) + 1), key=lambda size: abs(size - rows / pieces)):
        if is_allowed(size) and (rows % size == 0 or is_allowed(rows % size)):
            return [*range(0, rows, size), rows]
    return [0, rows]


def _count(given: Given, name: str, spec: TensorSpec) -> int:
    """How many examples an array holds: concatenated along the first axis, or stacked along one more."""
    shape, wanted = given.arrays[name].shape, spec.shape

    def fits(actual: Sequence[int], declared: Sequence[int | str]) -> bool:
        pairs = zip(actual, declared, strict=False)
        return len(actual) == len(declared) and all(a > 0 if isinstance(d, str) else a == d for a, d in pairs)

    if wanted is None or fits(shape, wanted):
        return 1
    if shape and shape[0] and fits(shape[1:], wanted):
        return shape[0]
    first = wanted[0] if wanted and isinstance(wanted[0], int) else 0
    if first and shape and shape[0] and shape[0] % first == 0 and fits(shape[1:], wanted[1:]):
        return shape[0] // first
    declared = ", ".join(map(str, wanted))
    raise ExampleError(
        f"{given.place}: {name!r} has shape {list(shape)}, which does not fit the input's shape [{declared}]. "
        "Give an array of that shape, or several concatenated along the first axis; or correct `inputs`."
    )


def _read(given: Given, rows: Rows, part: slice | None = None) -> Array:
    try:
        return rows[part] if part else rows.read() if isinstance(rows, npy.ArrayReader) else rows
    except npy.READ_ERRORS as error:
        raise damaged(given.place, error) from error


def _cast(place: str, name: str, array: Array, dtype: str) -> Array:
    """Floats may be rounded. Nothing may overflow, and whole numbers stay exact."""
    is_text = array.dtype.kind in "SUO" and all(isinstance(item, str | bytes) for item in array.flat)
    if dtype == "string" and is_text:
        items = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
        return np.array(items, object).reshape(array.shape)
    loss = f"holds {'text' if is_text else array.dtype.name}"
    if dtype != "string" and array.dtype.kind not in "SUOMm" and (array.dtype.kind != "c" or "complex" in dtype):
        with np.errstate(all="ignore"):
            cast = array.astype(dtype, copy=False)
        may_round = array.dtype.kind not in "iub" and cast.dtype.kind in "fc"
        lost = np.isfinite(array) & ~np.isfinite(cast) if may_round else cast != array
        if not lost.any():
            return cast
        loss = f"holds the {array.dtype.name} {array[lost].flat[0]}"
    raise ExampleError(
        f"{place}: {name!r} {loss}, which the input's type, {dtype}, cannot hold. Correct the examples or the dtype."
    )
