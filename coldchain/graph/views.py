"""A chain of reshapes, transposes and broadcasts, as the strides with which it reads its source.

A dynamic size stands as a large prime, so that it can be multiplied by others but never split.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from coldchain.graph import constants, ops
from coldchain.graph.ir import Shape, Value
from coldchain.graph.ops import Size

MOVES = ("Reshape", "Transpose")
REPEATS = ("BroadcastTo", "Tile", "GatherV2")
USUAL_RANK = 4  # GPU delegates take no more
LONGEST_CHAIN = 8
PRIMES = (2**61 - 1, 2**89 - 1, 2**107 - 1, 2**127 - 1)


class Piece(NamedTuple):
    """A factor of an axis. With a stride of 0, it repeats the source."""

    size: int
    stride: int


@dataclass(frozen=True)
class View:
    source: Value
    axes: list[list[Piece]]
    dynamic: dict[int, Value]  # the size that each prime stands for
    steps: tuple[Value, ...] = ()

    @property
    def pieces(self) -> list[Piece]:
        return joined(piece for axis in self.axes for piece in axis)

    def size(self, pieces: Iterable[Piece]) -> Size:
        total = math.prod(piece.size for piece in pieces)
        primes = [prime for prime in self.dynamic if total % prime == 0]
        return ops.product([total // math.prod(primes), *(self.dynamic[prime] for prime in primes)])

    def built(self) -> Value:
        """With one transpose, or none. No piece may repeat."""
        x, by_axis = self.source, [piece for axis in self.axes for piece in joined(axis)]
        if len(self.pieces) > 1:
            pieces = by_axis if len(by_axis) <= USUAL_RANK else self.pieces
            stored = sorted(pieces, key=lambda piece: -piece.stride)
            batch = [1] * (not self.axes[0] and len(pieces) < USUAL_RANK)  # GPU delegates want one batch throughout
            x = ops.reshape(x, [*batch, *(self.size([piece]) for piece in stored)])
            x = ops.transpose(x, [*range(len(batch)), *(len(batch) + stored.index(piece) for piece in pieces)])
            if [joined(axis) for axis in self.axes] == [[]] * len(batch) + [[piece] for piece in pieces]:
                return x
        return ops.reshape(x, [self.size(axis) for axis in self.axes])


def of(value: Value, moves: Sequence[str] = MOVES, longest: int = LONGEST_CHAIN) -> View | None:
    """The longest chain that ends here and that strides can express."""
    steps: list[Value] = []
    while value.op in moves and len(steps) < longest:
        steps.insert(0, value)
        value = value.node.inputs[0]
    for first in range(len(steps)):
        view = _whole(steps[first].node.inputs[0])
        for step in steps[first:]:
            view = view and _after(view, step)
        if view:
            return replace(view, steps=tuple(steps[first:]))
    return None


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Neighbours that also lie side by side in the source are one piece."""
    runs: list[Piece] = []
    for piece in pieces:
        if runs and runs[-1].stride == piece.size * piece.stride:
            piece = Piece(runs.pop().size * piece.size, piece.stride)
        runs.append(piece)
    return runs


def _whole(x: Value) -> View | None:
    if 0 in x.shape or x.shape.count(None) > len(PRIMES):
        return None
    primes, dynamic, sizes = iter(PRIMES), {}, []
    for axis, (size, told) in enumerate(zip(x.shape, _told(x), strict=True)):
        sizes.append(size or next(primes))
        if size is None:
            dynamic[sizes[-1]] = told or ops.scalar(ops.sizes(x)[axis])
    axes = [[Piece(size, math.prod(sizes[axis + 1 :]))] * (size != 1) for axis, size in enumerate(sizes)]
    return View(x, axes, dynamic)


def _told(x: Value) -> Sequence[Value | None]:
    """The sizes that an op was given. Of several dynamic ones, only these say which is which."""
    is_told = x.op in ("Reshape", "BroadcastTo") and x.node.inputs[1].op == "Pack" and x.shape.count(None) > 1
    if is_told and all(size.op != "Const" or constants.scalar(size) != -1 for size in x.node.inputs[1].node.inputs):
        return x.node.inputs[1].node.inputs
    return [None] * x.rank


def _after(view: View, step: Value) -> View | None:
    if step.op == "Transpose":
        order = constants.integers(step.node.inputs[1])
        return None if order is None else replace(view, axes=[view.axes[axis] for axis in order])
    if step.op == "BroadcastTo":
        return _broadcast(view, step)
    if step.op in REPEATS:
        return _repeated(view, step)
    sizes, pieces = _sizes(view, step), view.pieces[::-1]
    axes: list[list[Piece]] = []
    for size in sizes or ():
        axes.append([])
        while size > 1 and pieces:
            whole, stride = pieces.pop()
            taken = min(size, whole)
            if size % taken or whole % taken:
                return None
            axes[-1].append(Piece(taken, stride * (whole // taken)))
            pieces += [Piece(whole // taken, stride)] * (whole > taken)
            size //= taken
    return None if sizes is None else replace(view, axes=axes)


def _sizes(view: View, reshaped: Value) -> list[int] | None:
    total = math.prod(piece.size for piece in view.pieces)
    fixed = math.prod(size for size in reshaped.shape if size is not None)
    if not fixed:
        return None
    sizes, unused = [], dict(view.dynamic)
    for size, told in zip(reshaped.shape, _told(reshaped), strict=True):
        if size is None:
            size = next((prime for prime, value in unused.items() if value is told), 0)
            unused.pop(size, None)
        sizes.append(size)
    if sizes.count(0) == 1:  # a lone unknown follows from the others
        rest = math.prod(filter(None, sizes))
        sizes[sizes.index(0)] = total // rest
    return sizes if math.prod(sizes) == total else None


def _broadcast(view: View, step: Value) -> View | None:
    axes: list[list[Piece]] = [*([] for _ in range(step.rank - len(view.axes))), *view.axes]
    dynamic = dict(view.dynamic)
    for axis, (size, told) in enumerate(zip(step.shape, _told(step), strict=True)):
        own = math.prod(piece.size for piece in axes[axis])
        if own == 1 and size:
            axes[axis] = [Piece(size, 0)] * (size != 1)
        elif size is None and own in dynamic:
            dynamic[own] = told or dynamic[own]
        elif own != size:
            return None
    return replace(view, axes=axes, dynamic=dynamic)


def _repeated(view: View, step: Value) -> View | None:
    """A tile repeats whole axes, and a gather at 0, 0, 1, 1, ... their elements."""
    x, argument, *axis = step.node.inputs
    numbers, axes = constants.integers(argument), list(view.axes)
    if not numbers or step.rank != x.rank or step.node.attrs.get("batch_dims"):
        return None
    if step.op == "Tile":
        tiled = [[Piece(count, 0)] * (count != 1) + own for count, own in zip(numbers, axes, strict=True)]
        return replace(view, axes=tiled) if all(numbers) else None
    at = constants.integers(axis[0])
    count = len(numbers) // (x.shape[at[0]] or len(numbers)) if at else 0
    if not at or count < 2 or numbers != [place // count for place in range(count * (x.shape[at[0]] or 0))]:
        return None
    axes[at[0]] = [*axes[at[0]], Piece(count, 0)]
    return replace(view, axes=axes)


def origin(x: Value) -> tuple[Value, list[int | None]]:
    """What x is but for transposes and axes of size 1, and which axis of that each of x's is. None has size 1."""
    axes = [None if size == 1 else axis for axis, size in enumerate(x.shape)]
    for _ in range(LONGEST_CHAIN):
        if x.op == "Transpose" and (order := constants.integers(x.node.inputs[1])):
            earlier = dict(enumerate(order))
        elif x.op == "Reshape" and (kept := same_axes(x.shape, x.node.inputs[0].shape)) is not None:
            earlier = kept
        else:
            break
        x, axes = x.node.inputs[0], [None if axis is None else earlier[axis] for axis in axes]
    return x, axes


def same_axes(first: Shape, second: Shape) -> dict[int, int] | None:
    """Where the first shape's axes are in the second, if the two differ only by axes of size 1."""
    ours, theirs = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (first, second))
    if [first[axis] for axis in ours] != [second[axis] for axis in theirs]:
        return None
    return dict(zip(ours, theirs, strict=True))
