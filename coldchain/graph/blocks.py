"""A tensor with one block replaced, as a cache is written: TensorFlow's `TensorStridedSliceUpdate`, held to one form.

Its bounds are in range, its strides are 1, its masks name the axes that the block spans, and nothing broadcasts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import Size

OP = "TensorStridedSliceUpdate"
IN_FORM = 1 << 30  # a bit of the masks that stands for no axis, and tells these from a TensorFlow source's own


class Span(NamedTuple):
    start: Size
    end: Size

    @property
    def fixed(self) -> range | None:
        return range(self.start, self.end) if isinstance(self.start, int) and isinstance(self.end, int) else None


Spans = Sequence[Span | None]
"""For each axis. None is all of it."""


@dataclass(frozen=True)
class Update:
    target: Value
    block: Value
    spans: Spans

    def built(self) -> Value:
        x = self.target
        spans = [None if span == (0, size) else span for span, size in zip(self.spans, x.shape, strict=True)]
        if not (cut := [axis for axis, span in enumerate(spans) if span]):
            return self.block
        begin, end = (ops.vector([span[side] if span else 0 for span in spans]) for side in (0, 1))
        operands = [x, begin, end, ops.vector([1] * x.rank), self.block]
        return ops.emit(OP, operands, x.dtype, x.shape, **attributes(cut, x.rank))

    def by_selecting(self) -> Value:
        """The same in ops that every runtime has for every type."""
        block, checks = self.block, []
        for axis, (places, inside) in self.places().items():
            checks.append(inside)
            if block.shape[axis] != 1:
                block = ops.gather(block, ops.reshape(places, [-1]), axis)
        return ops.select(all_of(checks), block, self.target)

    def places(self) -> dict[int, tuple[Value, Value]]:
        """Along each axis that is cut: the block's nearest place, and whether it lies there. Both broadcast."""
        found, x = {}, self.target
        for axis, span in enumerate(self.spans):
            if span:
                own = ops.reshape(ops.count(0, ops.sizes(x)[axis]), [-1, *[1] * (x.rank - 1 - axis)])
                places, last = ops.sub(own, span.start), ops.sub(ops.scalar(ops.sizes(self.block)[axis]), 1)
                nearest = ops.elementwise("Minimum", ops.elementwise("Maximum", places, 0), last)
                found[axis] = nearest, ops.elementwise("Equal", nearest, places)
        return found


def all_of(conditions: Iterable[Value]) -> Value:
    return reduce(partial(ops.elementwise, "LogicalAnd"), conditions)


def attributes(cut: Sequence[int], rank: int) -> dict[str, int]:
    mask = IN_FORM + sum(1 << axis for axis in range(rank) if axis not in cut)
    return {"begin_mask": mask, "end_mask": mask}


def is_update(node: Node) -> bool:
    return node.op == OP and bool(node.attrs.get("begin_mask", 0) & IN_FORM)


def update_of(value: Value) -> Update | None:
    if not is_update(value.node):
        return None
    mask = value.node.attrs["begin_mask"]
    target, begin, end, _, block = value.node.inputs
    spans = map(Span, _sizes(begin, target.rank), _sizes(end, target.rank))
    return Update(target, block, [None if mask >> axis & 1 else span for axis, span in enumerate(spans)])


def box_of(value: Value) -> list[range | None] | None:
    """What a slice at fixed places takes of each axis. None is all of it."""
    if value.op != "Slice":
        return None
    x, begin, size = value.node.inputs
    box: list[range | None] = []
    for whole, start, length in zip(x.shape, _sizes(begin, x.rank), _sizes(size, x.rank), strict=True):
        if isinstance(start, Value) or isinstance(length, Value) or (length == -1 and start and whole is None):
            return None
        is_all = start == 0 and length in (-1, whole)
        box.append(None if is_all else range(start, (whole or 0) if length == -1 else start + length))
    return box


def sliced(x: Value, box: Sequence[range | None]) -> Value:
    box = [None if part == range(size or -1) and size else part for part, size in zip(box, x.shape, strict=True)]
    if all(part is None for part in box):
        return x
    sizes = [len(part) if part is not None else size or -1 for part, size in zip(box, x.shape, strict=True)]
    return ops.slice_(x, [0 if part is None else part.start for part in box], sizes)


def along(x: Value, axis: int, part: range) -> Value:
    return sliced(x, [part if at == axis else None for at in range(x.rank)])


def _sizes(vector: Value, count: int) -> list[Size]:
    def plain(item: Size) -> Size:
        numbers = constants.integers(item) if isinstance(item, Value) else None
        return numbers[0] if numbers else item

    if vector.op in ("Reshape", "ExpandDims") and vector.node.inputs[0].shape == ():  # Grappler's Pack of one
        return [plain(vector.node.inputs[0])]
    return [plain(item) for item in ops.items(vector, [None] * count)]
