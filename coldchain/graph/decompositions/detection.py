"""Non-maximum suppression by class and batch, as a loop over the kernel for one list of boxes."""

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.decompositions.elementwise import equal, less, maximum, minimum
from coldchain.graph.ir import Graph, Node, Value
from coldchain.graph.ops import add, elementwise, gather, mul, reshape, select
from coldchain.graph.rewrites.functions import numbered
from coldchain.graph.rewriting import Replacement, rewrite

BELOW_ALL = float(np.finfo(np.float32).min)


@rewrite("CombinedNonMaxSuppression")
def combined(node: Node) -> Replacement:
    """Each class keeps its own boxes, and each image the best of those."""
    boxes, scores, *limits, overlap, threshold = node.inputs
    per_class, total = (int(constants.scalar(limit) or 0) for limit in limits)
    kinds, classes = boxes.shape[2], scores.shape[2]
    if not (per_class and total and kinds and classes):
        return None
    batch, count, _ = ops.sizes(scores)
    total = min(total, per_class * classes) if node.attrs.get("pad_per_class") else total
    per_class = min(per_class, total, scores.shape[1] or total)
    box_lists = reshape(ops.transpose(boxes, [0, 2, 1, 3]), [-1, count, 4])
    score_lists = reshape(ops.transpose(scores, [0, 2, 1]), [-1, count])
    chosen = _suppress_each(box_lists, score_lists, classes // kinds, per_class, overlap, threshold)

    starts = mul(reshape(ops.count(0, ops.product([batch, classes])), [-1, 1]), count)
    places = reshape(add(starts, maximum(chosen, 0)), [-1, classes * per_class])  # in all scores, flattened
    ranked = select(less(reshape(chosen, ops.sizes(places)), 0), BELOW_ALL, gather(reshape(score_lists, [-1]), places))
    kept = min(total, classes * per_class)
    shape = (places.shape[0], kept)
    best, order = Node(
        "TopKV2", [ranked, ops.scalar(kept)], [("float32", shape), ("int32", shape)], {"sorted": True}
    ).outputs
    picked = gather(reshape(places, [-1]), add(order, mul(reshape(ops.count(0, batch), [-1, 1]), classes * per_class)))
    lists, within = (elementwise(op, picked, count) for op in ("FloorDiv", "FloorMod"))
    found = gather(
        reshape(box_lists, [-1, 4]), add(mul(elementwise("FloorDiv", lists, classes // kinds), count), within)
    )
    found = minimum(maximum(found, 0), 1) if node.attrs.get("clip_boxes", True) else found
    labels = ops.cast(elementwise("FloorMod", lists, classes), "float32")
    is_real = elementwise("Greater", best, BELOW_ALL)
    results = [select(reshape(is_real, [-1, kept, 1]), found, 0), select(is_real, best, 0), select(is_real, labels, 0)]
    return [*(_padded(x, total - kept) for x in results), ops.reduce("Sum", ops.cast(is_real, "int32"), [1])]


def _suppress_each(boxes: Value, scores: Value, sharing: int, most: int, overlap: Value, threshold: Value) -> Value:
    """[lists, most]: the boxes that each list of scores keeps, and then -1s. `sharing` lists have the same boxes."""
    lists = ops.sizes(scores)[0]
    start = [
        ops.scalar(0),
        ops.broadcast_to(ops.scalar(-1), [lists, most]),
        boxes,
        scores,
        strictly(overlap),
        threshold,
    ]

    def arguments() -> list[Value]:
        return [ops.placeholder(x.dtype, x.inferred_shape) for x in start]

    tested = arguments()
    cond = Graph(numbered(tested), numbered([less(tested[0], ops.sizes(tested[3])[0])]))
    state = index, table, all_boxes, all_scores, *limits = arguments()
    operands = [gather(all_boxes, elementwise("FloorDiv", index, sharing)), gather(all_scores, index), ops.scalar(most)]
    types = [("int32", (most,)), ("int32", ())]
    kept, count = Node("NonMaxSuppressionV4", [*operands, *limits], types, {"pad_to_max_output_size": True}).outputs
    here = reshape(equal(ops.count(0, ops.sizes(table)[0]), index), [-1, 1])
    table = select(elementwise("LogicalAnd", here, less(ops.count(0, most), count)), kept, table)
    body = Graph(numbered(state), numbered([add(index, 1), table, *state[2:]]))
    results = [(x.dtype, x.inferred_shape) for x in start]
    return Node("StatelessWhile", start, results, {"cond": cond, "body": body}).outputs[1]


def strictly(overlap: Value) -> Value:
    """TensorFlow suppresses above this overlap, and the other runtimes from it on."""
    known = constants.scalar(overlap)
    if known is None:
        return overlap
    above = max(np.nextafter(np.float32(known), np.float32(2)), np.finfo(np.float32).tiny)
    return ops.const(min(above, 1), "float32")


def _padded(x: Value, missing: int) -> Value:
    widths = [[0, missing * (axis == 1)] for axis in range(x.rank)]
    return ops.apply("Pad", x, ops.const(widths, "int32")) if missing else x


REWRITES = [combined]
