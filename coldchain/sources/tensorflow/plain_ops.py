"""Ops of a source that no format keeps as they are, once their shapes are known."""

from coldchain.graph import blocks, constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import Size, elementwise
from coldchain.graph.rewriting import either_order, rewrite


def _clamped(start: Size, last: Size) -> Size:
    """XLA moves a window that would stick out back inside."""
    if isinstance(start, int) and isinstance(last, int):
        return min(max(start, 0), last)
    return elementwise("Minimum", elementwise("Maximum", ops.scalar(start), 0), last)


def _less(a: Size, b: Size) -> Size:
    return a - b if isinstance(a, int) and isinstance(b, int) else ops.sub(a, b)


@rewrite("XlaDynamicSlice")
def dynamic_slice(node: Node) -> Value:
    """Unlike a Slice, a gather has a fixed shape in every runtime."""
    x, starts, sizes = node.inputs
    known = node.output.inferred_shape or [None] * x.rank
    windows = zip(ops.items(starts, [None] * x.rank), ops.items(sizes, known), ops.sizes(x), strict=True)
    for axis, (start, size, whole) in enumerate(windows):
        if not (isinstance(size, int) and size == whole):
            x = ops.gather(x, ops.add(ops.count(0, size), _clamped(start, _less(whole, size))), axis)
    return x


@rewrite("XlaDynamicUpdateSlice")
def dynamic_update_slice(node: Node) -> Value:
    x, update, starts = node.inputs
    spans: list[blocks.Span | None] = []
    for start, size, whole in zip(ops.items(starts, [None] * x.rank), ops.sizes(update), ops.sizes(x), strict=True):
        first = _clamped(start, _less(whole, size))
        end = first + size if isinstance(first, int) and isinstance(size, int) else ops.add(first, size)
        spans.append(None if isinstance(size, int) and size == whole else blocks.Span(first, end))
    return blocks.Update(x, update, spans).built()


@rewrite("Minimum")
def settled_size(node: Node) -> Value | None:
    """min(n, max(n, x)) = n, which is how CategoryEncoding and tf.math.bincount say that there are n bins."""
    for bound, inner in either_order(node):
        if inner.op == "Maximum" and "int" in bound.dtype and bound.inferred_shape == node.output.inferred_shape == ():
            most = constants.scalar(bound) if bound.op == "Const" else None
            if most is not None and most in map(constants.scalar, inner.node.inputs):
                return bound
    return None


REWRITES = [dynamic_slice, dynamic_update_slice, settled_size]
