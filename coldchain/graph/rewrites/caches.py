"""A cache that every layer writes to and reads from is copied once, not once for each layer.

A layer reads its own part, with its own rows put in. The whole cache is written at the end, with all rows at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from coldchain.graph import blocks, ops, rewriting, views
from coldchain.graph.blocks import Span, Update
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.rewrites import slices
from coldchain.graph.rewriting import Rewrite, rewrite

Box = Sequence[range | None]
HIGHEST_RANK = 6
MOST_SKIPPED = 64  # updates passed one by one. Layers that write in order pass them all at once.


def shorten_chains(model: Model, tidying: Sequence[Rewrite]) -> None:
    for graph in model.graphs():
        if any(node.op == blocks.OP for node in graph.nodes()):
            rewriting.apply(graph, [*tidying, _Reading().rewrite])
            while rewriting.sweep(graph, [_merging(graph)]):
                pass
            rewriting.apply(graph, [*tidying, update_stack_at_once])
            rewriting.apply(graph, [*tidying, reshape_before_update, fixed_update_as_concat, unusual_update_as_select])


class _Reading:
    def __init__(self) -> None:
        self.rewrite = Rewrite(("Slice",), self.read_through_updates)
        self._written: dict[Value, tuple[Value, Box]] = {}

    def read_through_updates(self, node: Node) -> Value | None:
        """update(x, block)[part] = update(x[part], block[part]), which is x[part] where the two do not meet."""
        box = blocks.box_of(node.output) if blocks.update_of(node.inputs[0]) else None
        if box is None or 0 in node.output.shape:
            return None
        x = self._before(node.inputs[0], box)
        if (update := blocks.update_of(x)) and (inner := _within(update, box)):
            return replace(inner, target=blocks.sliced(self._before(update.target, box), box)).built()
        return None if x is node.inputs[0] else blocks.sliced(x, box)

    def _before(self, x: Value, box: Box) -> Value:
        """x without its last updates, as far as they miss the box."""
        for _ in range(MOST_SKIPPED):
            if not (update := blocks.update_of(x)):
                break
            first, written = self._chain(x)
            if _apart(written, box):
                return first
            if not _apart(_box(update), box):
                break
            x = update.target
        return x

    def _chain(self, x: Value) -> tuple[Value, Box]:
        """What a chain of updates starts from, and a box around all that it writes."""
        pending = []
        while x not in self._written and (update := blocks.update_of(x)):
            pending.append((x, _box(update)))
            x = update.target
        first, around = self._written.get(x) or (x, pending[-1][1])
        for value, box in reversed(pending):
            pairs = zip(around, box, strict=True)
            around = [range(min(a.start, b.start), max(a.stop, b.stop)) if a and b else None for a, b in pairs]
            self._written[value] = first, around
        return first, around


def _box(update: Update) -> Box:
    return [span and span.fixed for span in update.spans]


def _apart(first: Box, second: Box) -> bool:
    return any(a and b and (a.stop <= b.start or b.stop <= a.start) for a, b in zip(first, second, strict=True))


def _within(update: Update, box: Box) -> Update | None:
    """The same update, as seen from inside a box that it meets."""
    spans: list[Span | None] = []
    taken: list[range | None] = []
    for span, part in zip(update.spans, box, strict=True):
        if span is None or part is None:
            spans.append(span)
            taken.append(part)
            continue
        if not (own := span.fixed) or not (both := range(max(own.start, part.start), min(own.stop, part.stop))):
            return None
        spans.append(Span(both.start - part.start, both.stop - part.start))
        taken.append(range(both.start - own.start, both.stop - own.start))
    return Update(update.target, blocks.sliced(update.block, taken), spans)


def _merging(graph: Graph) -> Rewrite:
    continued = {node.inputs[0] for node in graph.nodes() if node.op == blocks.OP}

    @rewrite(blocks.OP)
    def merge_updates(node: Node) -> Value | None:
        """Blocks that lie side by side are written as one. A chain is taken whole, from its end."""
        if node.output in continued and rewriting.used_once(node.output):
            return None
        chain, x = [], node.output
        while (update := blocks.update_of(x)) and (x is node.output or rewriting.used_once(x)):
            chain.append(update)
            x = update.target
        runs: list[tuple[list[Update], tuple[int, bool] | None]] = []
        for update in reversed(chain):
            step = _step(runs[-1][0][-1], update) if runs else None
            if step and runs[-1][1] in (None, step):
                runs[-1][0].append(update)
                runs[-1] = runs[-1][0], step
            else:
                runs.append(([update], None))
        if len(runs) == len(chain):
            return None
        for run, step in runs:
            x = replace(_as_one(run, *step) if step else run[0], target=x).built()
        return x

    return merge_updates


def _step(earlier: Update, later: Update) -> tuple[int, bool] | None:
    """The axis along which one block follows the other, and whether upwards."""
    pairs = list(zip(earlier.spans, later.spans, strict=True))
    differing = [axis for axis, (a, b) in enumerate(pairs) if a != b]
    if len(differing) != 1:
        return None
    a, b = pairs[differing[0]]
    if not (a and b and a.fixed and b.fixed) or (a.end != b.start and b.end != a.start):
        return None
    return differing[0], a.end == b.start


def _as_one(run: list[Update], axis: int, upwards: bool) -> Update:
    run = run if upwards else run[::-1]
    spans, first, last = list(run[0].spans), run[0].spans[axis], run[-1].spans[axis]
    assert first and last
    spans[axis] = Span(first.start, last.end)
    return Update(run[0].target, ops.concat([update.block for update in run], axis), spans)


@rewrite("ConcatV2")
def update_stack_at_once(node: Node) -> Value | None:
    """stack(update(x[0], a), update(x[1], b)) = update(x, stack(a, b))"""
    axis, updates = slices.axis_of(node), []
    for part in node.inputs[:-1]:
        if axis is None or not (update := _reshaped_update(part)):
            return None
        updates.append(update)
    if axis is None or updates[0].spans[axis] or any(a.spans != b.spans for a, b in pairwise(updates)):
        return None
    whole = slices.rejoined([update.target for update in updates], axis)
    return whole and Update(whole, ops.concat([update.block for update in updates], axis), updates[0].spans).built()


@rewrite("Reshape")
def reshape_before_update(node: Node) -> Value | None:
    """A layer's part loses its axis of size 1 as it is read, where that takes no second copy."""
    x = node.inputs[0]
    update = _reshaped_update(node.output) if rewriting.used_once(x) and node.output.rank < x.rank else None
    return update.built() if update else None


def _reshaped_update(x: Value) -> Update | None:
    """Also with axes of size 1 added or removed afterwards."""
    if x.op != "Reshape":
        return blocks.update_of(x)
    update = blocks.update_of(x.node.inputs[0])
    axes = views.same_axes(x.shape, update.target.shape) if update and x.shape.count(None) <= 1 else None
    if not update or axes is None or any(span and at not in axes.values() for at, span in enumerate(update.spans)):
        return None

    def reshaped(y: Value) -> Value:
        sizes = ops.sizes(y)
        return ops.reshape(y, [sizes[axes[axis]] if axis in axes else 1 for axis in range(x.rank)])

    spans = [update.spans[axes[axis]] if axis in axes else None for axis in range(x.rank)]
    return Update(reshaped(update.target), reshaped(update.block), spans)


@rewrite(blocks.OP)
def fixed_update_as_concat(node: Node) -> Value | None:
    """At a fixed place, a block is joined with what lies around it, which every accelerator can do."""
    update = blocks.update_of(node.output)
    if not update:
        return None
    cut = [(axis, span.fixed, update.target.shape[axis]) for axis, span in enumerate(update.spans) if span]
    if not all(part and size for _, part, size in cut):
        return None
    x, surroundings = update.target, []
    for axis, part, size in cut:
        assert part and size
        before, after = (
            [blocks.along(x, axis, side)] if side else [] for side in (range(part.start), range(part.stop, size))
        )
        surroundings.append((axis, before, after))
        x = blocks.along(x, axis, part)
    x = update.block
    for axis, before, after in reversed(surroundings):
        x = ops.concat([*before, x, *after], axis)
    return x


@rewrite(blocks.OP)
def unusual_update_as_select(node: Node) -> Value | None:
    """The formats have their fast ways for floats, up to the rank of a cache of keys and values together."""
    update = blocks.update_of(node.output)
    return (
        update.by_selecting()
        if update and (node.output.dtype != "float32" or node.output.rank > HIGHEST_RANK)
        else None
    )
