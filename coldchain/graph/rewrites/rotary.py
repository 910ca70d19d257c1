"""Rotary embeddings end as `x * cosines + swapped(x) * sines`, whose tables all layers share. No bit changes."""

from coldchain.graph import blocks, constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewrites.slices import axis_of
from coldchain.graph.rewriting import either_order, rewrite, used_once


@rewrite("ConcatV2")
def rotate_halves(node: Node) -> Value | None:
    """[a c - b s, b c + a s] = [a, b] [c, c] + [b, a] [-s, s], where a and b are halves, or alternate."""
    if len(node.inputs) != 3 or node.output.dtype != "float32" or axis_of(node) != node.output.rank - 1:
        return None
    is_stack = all(x.op == "Reshape" and x.node.inputs[0].shape == x.shape[:-1] for x in node.inputs[:2])
    first, second = (x.node.inputs[0] if is_stack else x for x in node.inputs[:2])
    terms = [*first.node.inputs, *second.node.inputs]
    if (first.op, second.op) != ("Sub", "AddV2") or any(term.op != "Mul" for term in terms):
        return None
    crossed = {frozenset(term.node.inputs) for term in terms[2:]}
    for a, cos in either_order(terms[0].node):
        for b, sin in either_order(terms[1].node):
            if crossed != {frozenset((b, cos)), frozenset((a, sin))} or a.shape != first.shape:
                continue
            x = _pairs_of(a, b) if is_stack else _halves_of(a, b)
            if x and cos.shape == sin.shape and cos.shape[-1:] == a.shape[-1:]:
                return _rotated(x, *([_column(cos), _column(sin)] if is_stack else [cos, sin]))
    return None


@rewrite("Mul")
def sign_in_sines(node: Node) -> Value | None:
    """[-b, a] s = [b, a] (s [-1, 1])"""
    for turned, sin in either_order(node):
        if turned.op != "ConcatV2" or len(turned.node.inputs) != 3 or axis_of(turned.node) != turned.rank - 1:
            continue
        negated, a, _ = turned.node.inputs
        if negated.op != "Neg" or not used_once(turned) or a.dtype != "float32" or not (half := a.shape[-1]):
            continue
        if negated.shape == a.shape and turned.shape == node.output.shape and sin.shape != turned.shape:
            signs = ops.const([-1] * half + [1] * half, "float32")
            return ops.mul(ops.concat([negated.node.inputs[0], a], -1), ops.mul(sin, signs))
    return None


def _rotated(x: Value, cos: Value, sin: Value) -> Value:
    half = (x.shape[-1] or 0) // 2
    swapped = ops.concat([blocks.along(x, x.rank - 1, part) for part in (range(half, 2 * half), range(half))], -1)
    sines = ops.concat([ops.elementwise("Neg", sin), sin], -1)
    return ops.add(ops.mul(x, ops.concat([cos, cos], -1)), ops.mul(swapped, sines))


def _halves_of(a: Value, b: Value) -> Value | None:
    if a.op != "Slice" or b.op != "Slice" or a.node.inputs[0] is not b.node.inputs[0] or not (half := a.shape[-1]):
        return None
    x, rest = a.node.inputs[0], [None] * (a.rank - 1)
    if blocks.box_of(a) != [*rest, range(half)] or blocks.box_of(b) != [*rest, range(half, 2 * half)]:
        return None
    return blocks.along(x, x.rank - 1, range(2 * half))


def _pairs_of(a: Value, b: Value) -> Value | None:
    """x as [..., 2], if a and b are its two columns."""
    if a.op == b.op == "Reshape" and all(x.node.inputs[0].shape == (*x.shape, 1) for x in (a, b)):
        return _halves_of(a.node.inputs[0], b.node.inputs[0])
    if a.op != "StridedSlice" or b.op != "StridedSlice" or (x := a.node.inputs[0]) is not b.node.inputs[0]:
        return None
    if a.shape != b.shape or x.shape != (*a.shape[:-1], 2 * (a.shape[-1] or 0)) or [*map(_phase, (a, b))] != [0, 1]:
        return None
    return ops.reshape(x, [*ops.sizes(x)[:-1], a.shape[-1] or 0, 2])


def _phase(x: Value) -> int | None:
    """The k of `x[..., k::2]`, for a slice that is known to keep the other sizes."""
    begin, strides, masks = constants.integers(x.node.inputs[1]), constants.integers(x.node.inputs[3]), x.node.attrs
    if not begin or strides != [*[1] * (len(begin) - 1), 2] or any(begin[:-1]):
        return None
    if (
        masks.get("new_axis_mask")
        or masks.get("shrink_axis_mask")
        or (len(begin) < x.rank and masks.get("ellipsis_mask") != 1)
    ):
        return None
    is_whole = None not in x.shape or masks.get("end_mask", 0) | masks.get("ellipsis_mask", 0) == 2 ** len(begin) - 1
    return begin[-1] if is_whole else None


def _column(x: Value) -> Value:
    return ops.reshape(x, [*ops.sizes(x), 1])


REWRITES = [rotate_halves, sign_in_sines]
