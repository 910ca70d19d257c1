"""The shape of an op's result, from its operands and attributes. None is a size that only a run can tell."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from coldchain.graph.ir import Shape, UnknownRankError, Value


def entries(vector: Value) -> list[int | None]:
    """What is known of an integer vector: a shape, a permutation or a list of axes."""
    if vector.op == "Const":
        return [int(item) for item in vector.node.attrs["value"].flat]
    if vector.op == "Pack" and vector.rank == 1:
        return [entries(item)[0] for item in vector.node.inputs]
    if vector.size is None:
        raise UnknownRankError(vector.node.name)
    return [None] * vector.size


def common(*shapes: Shape) -> Shape:
    """As NumPy broadcasts them."""

    def merged(column: tuple[int | None, ...]) -> int | None:
        fixed = {size for size in column if size not in (1, None)}
        if len(fixed) > 1:
            raise ValueError(f"the shapes {shapes} do not broadcast")
        return fixed.pop() if fixed else None if None in column else 1

    return tuple(map(merged, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))[::-1]


def same(x: Value, *_: Value, **__: Any) -> Shape:
    return x.shape


def broadcast(*operands: Value, **_: Any) -> Shape:
    return common(*(operand.shape for operand in operands))


def given(vector: Value) -> Shape:
    return tuple(None if size is None or size < 0 else size for size in entries(vector))


def reshaped(x: Value, sizes: Value, **_: Any) -> Shape:
    shape = given(sizes)
    known = math.prod(size for size in shape if size is not None)
    if x.size is None or shape.count(None) > 1 or not known:
        return shape
    if x.size % known or (None not in shape and x.size != known):
        raise ValueError(f"{x.shape} does not reshape to {shape}")
    return tuple(x.size // known if size is None else size for size in shape)


def expanded(x: Value, axis: Value, **_: Any) -> Shape:
    (at,) = _axes(axis, x.rank + 1)
    return (*x.shape[:at], 1, *x.shape[at:])


def squeezed(x: Value, squeeze_dims: Sequence[int] = (), **_: Any) -> Shape:
    if not squeeze_dims and None in x.shape:
        raise UnknownRankError(x.node.name)
    dropped = {axis % x.rank for axis in squeeze_dims} or {axis for axis, size in enumerate(x.shape) if size == 1}
    return tuple(size for axis, size in enumerate(x.shape) if axis not in dropped)


def transposed(x: Value, order: Value, **_: Any) -> Shape:
    return tuple(None if axis is None else x.shape[axis] for axis in entries(order))


def sliced(x: Value, begin: Value, size: Value, **_: Any) -> Shape:
    """A size of -1 runs to the end of its axis."""
    return tuple(
        wanted if wanted != -1 else None if whole is None or start is None else whole - start
        for whole, start, wanted in zip(x.shape, entries(begin), entries(size), strict=True)
    )


def padded(x: Value, widths: Value, *_: Value, **__: Any) -> Shape:
    pads = entries(widths)
    return tuple(_total(each) for each in zip(x.shape, pads[::2], pads[1::2], strict=True))


def tiled(x: Value, times: Value, **_: Any) -> Shape:
    return tuple(
        None if size is None or n is None else size * n for size, n in zip(x.shape, entries(times), strict=True)
    )


def joined(*operands: Value, **_: Any) -> Shape:
    *parts, axis = operands
    (at,) = _axes(axis, parts[0].rank)
    columns = list(zip(*(part.shape for part in parts), strict=True))
    return tuple(_total(column) if axis == at else _agreed(column) for axis, column in enumerate(columns))


def stacked(*parts: Value, axis: int = 0, **_: Any) -> Shape:
    shape = [_agreed(column) for column in zip(*(part.shape for part in parts), strict=True)]
    shape.insert(axis % (len(shape) + 1), len(parts))
    return tuple(shape)


def gathered(x: Value, indices: Value, axis: Value, batch_dims: int = 0, **_: Any) -> Shape:
    (at,) = _axes(axis, x.rank)
    return (*x.shape[:at], *indices.shape[batch_dims:], *x.shape[at + 1 :])


def gathered_nd(x: Value, indices: Value, **_: Any) -> Shape:
    if indices.shape[-1] is None:
        raise UnknownRankError(indices.node.name)
    return (*indices.shape[:-1], *x.shape[indices.shape[-1] :])


def reduced(x: Value, axes: Value, keep_dims: bool = False, **_: Any) -> Shape:
    gone = _axes(axes, x.rank)
    return tuple(1 if axis in gone else size for axis, size in enumerate(x.shape) if keep_dims or axis not in gone)


def multiplied(a: Value, b: Value, *_: Value, **attrs: Any) -> Shape:
    flip_a, flip_b = flips(attrs)
    _agreed([a.shape[-2 if flip_a else -1], b.shape[-1 if flip_b else -2]])
    return (*common(a.shape[:-2], b.shape[:-2]), a.shape[-1 if flip_a else -2], b.shape[-2 if flip_b else -1])


def flips(attrs: dict[str, Any]) -> tuple[bool, bool]:
    """Whether a matrix product reads each operand transposed."""
    return bool(attrs.get("transpose_a") or attrs.get("adj_x")), bool(attrs.get("transpose_b") or attrs.get("adj_y"))


def convolved(x: Value, kernel: Value, *_: Value, **attrs: Any) -> Shape:
    return _slid(x, (1, *kernel.shape[:-2], 1), kernel.shape[-1], attrs)


def convolved_by_channel(x: Value, kernel: Value, *_: Value, **attrs: Any) -> Shape:
    *window, channels, copies = kernel.shape
    return _slid(x, (1, *window, 1), channels and copies and channels * copies, attrs)


def pooled(x: Value, ksize: Sequence[int], **attrs: Any) -> Shape:
    return _slid(x, tuple(ksize), -1, attrs)


def _slid(x: Value, window: Shape, channels: int | None, attrs: dict[str, Any]) -> Shape:
    if attrs.get("data_format", "").startswith("NC"):  # rewritten before any rule needs it
        return (None,) * x.rank
    pads = attrs.get("explicit_paddings") or [0] * 2 * x.rank
    shape: list[int | None] = []
    for axis, (size, width, stride) in enumerate(zip(x.shape, window, attrs["strides"], strict=True)):
        if size is None or width is None:
            shape.append(None)
            continue
        reach = 0 if attrs["padding"] == "SAME" else (width - 1) * (attrs.get("dilations") or [1] * x.rank)[axis]
        shape.append(max(0, -(-(size + pads[2 * axis] + pads[2 * axis + 1] - reach) // stride)))
    return tuple(shape) if channels == -1 else (*shape[:-1], channels)


def _axes(vector: Value, rank: int) -> list[int]:
    axes = [axis % max(1, rank) for axis in entries(vector) if axis is not None]
    if len(axes) != vector.size:
        raise UnknownRankError(vector.node.name)
    return axes


def _total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(size or 0 for size in sizes)


def _agreed(sizes: Sequence[int | None]) -> int | None:
    fixed = set(sizes) - {None}
    if len(fixed) > 1:
        raise ValueError(f"the sizes {sizes} should be equal")
    return next(iter(fixed), None)
