"""Text, from the little that every backend can do with strings: split, join, hash and look up.

Nothing else can move a string that is computed. So what is done to it next is done first, and its result is moved.
"""

import re
import string
from collections.abc import Sequence

import numpy as np

from coldchain.graph import constants, ops, rewriting
from coldchain.graph.bounds import MOVING
from coldchain.graph.decompositions import sparse
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.rewriting import Replacement, either_order, rewrite
from coldchain.store.arrays import Array
from coldchain.targets.tfjs import catalog

WHITESPACE = " \t\n\v\f\r"
WHOLE_ROW = 2**30  # no row has this many pieces, so its one n-gram is all of it
# A set of ASCII characters, or one of them. Python reads these as RE2 does.
CHARACTERS = re.compile(r"(\[(?!\^)(?:\\[^\w]|\\[dwnrt]|[^\]\\])+\]|\\[^\w]|[^\\.^$|?*+()\[\]{}])(\+?)", re.ASCII)
ONE_BY_ONE = ("LookupTableFindV2", "StringToHashBucketFast", "StringLower", "StaticRegexReplace")


def translate(model: Model) -> None:
    tables = _Tables(model)
    rewriting.apply(model, [split, tables.comparing(), measure_numbers, do_before_moving])
    rewriting.apply(model, [tables.picking(), lower, replace_characters])


@rewrite("StringLower")
def lower(node: Node) -> Value | None:
    if node.attrs.get("encoding"):
        return None
    return _replaced(node.inputs[0], [(letter, letter.lower()) for letter in string.ascii_uppercase])


@rewrite("StaticRegexReplace")
def replace_characters(node: Node) -> Value | None:
    pattern, new = node.attrs["pattern"], node.attrs["rewrite"]
    found = CHARACTERS.fullmatch(pattern) if pattern.isascii() and "[:" not in pattern else None
    if not found or (found[2] and new) or "\\" in new or not node.attrs.get("replace_global", True):
        return None
    old = "".join(each for each in map(chr, range(128)) if re.fullmatch(found[1], each, re.ASCII))
    return _replaced(node.inputs[0], [(old, new)]) if catalog.survives_as_attribute(new) and len(old) < 128 else None


@rewrite("StringSplitV2")
def split(node: Node) -> Replacement:
    text, given = node.inputs[0], constants.literal(node.inputs[1])
    separator = None if given is None else given.item().decode("latin-1")
    if separator is None or len(separator) > 1 or node.attrs.get("maxsplit", -1) >= 0:
        return None
    if not separator:
        return _split(text, WHITESPACE, skip_empty=True)
    if not catalog.survives_as_attribute(separator):
        return None
    # An empty string has one piece here, and none in TF.js. With a separator appended, each has one too many.
    indices, pieces, shape = _split(_appended(text, separator), separator)
    is_last = ops.concat(
        [ops.elementwise("Equal", ops.slice_(sparse.column(indices, 1), [1], [-1]), 0), ops.const([True])], 0
    )
    kept = sparse.positions(ops.elementwise("LogicalNot", is_last))
    return [ops.gather(indices, kept), ops.gather(pieces, kept), ops.sub(shape, np.array([0, 1]))]


@rewrite(*ONE_BY_ONE)
def do_before_moving(node: Node) -> Value | None:
    """f(gather(x, i)) = gather(f(x), i)"""
    at = int(node.op == "LookupTableFindV2")
    moved = node.inputs[at]
    if not _needs_other_means(moved) or len(moved.node.outputs) > 1:
        return None

    def applied(x: Value) -> Value:
        operands = [*node.inputs[:at], x, *node.inputs[at + 1 :]]
        return ops.emit(node.op, operands, node.output.dtype, x.inferred_shape, **node.attrs)

    operands = [applied(x) if x.dtype == "string" else x for x in moved.node.inputs]
    return ops.emit(moved.op, operands, node.output.dtype, moved.inferred_shape, **moved.node.attrs)


@rewrite("Shape", "Size")
def measure_numbers(node: Node) -> Value | None:
    """shape(x) = shape(hash(x))"""
    (x,) = node.inputs
    if not _needs_other_means(x):
        return None
    return ops.rebuilt(node, [ops.emit("StringToHashBucketFast", [x], "int64", x.inferred_shape, num_buckets=1)]).output


def _needs_other_means(x: Value) -> bool:
    if x.dtype != "string" or x.op not in MOVING:
        return False
    return x.op not in catalog.ON_STRINGS or any(map(_needs_other_means, x.node.inputs))


class _Tables:
    """Adds lookup tables to a model's initializer."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def comparing(self) -> rewriting.Rewrite:
        @rewrite("Equal", "NotEqual")
        def compare_by_looking_up(node: Node) -> Value | None:
            for text, other in either_order(node):
                if text.dtype == "string" and other.size == 1 and (word := constants.literal(other)) is not None:
                    found = self._look_up(word.reshape(1), np.ones(1, np.int32), ops.with_rank(text, node.output.rank))
                    return ops.elementwise(node.op, found, 1)
            return None

        return compare_by_looking_up

    def picking(self) -> rewriting.Rewrite:
        @rewrite(*(MOVING.keys() - catalog.ON_STRINGS))
        def pick_by_looking_up(node: Node) -> Value | None:
            """Constant strings are numbered, and their numbers are moved."""
            texts = [x for x in node.inputs if x.dtype == "string"]
            if not texts or len(node.outputs) > 1 or any(x.op != "Const" for x in texts):
                return None
            words = np.unique(np.concatenate([constants.evaluate(x).ravel() for x in texts]))
            operands = [
                ops.const(np.searchsorted(words, constants.evaluate(x)), "int32") if x in texts else x
                for x in node.inputs
            ]
            numbers = ops.emit(node.op, operands, "int32", node.output.inferred_shape, **node.attrs)
            return self._look_up(np.arange(len(words), dtype=np.int32), words, numbers)

        return pick_by_looking_up

    def _look_up(self, keys: Array, values: Array, wanted: Value) -> Value:
        initializer = self._model.initializer = self._model.initializer or Graph({}, {})
        columns = [ops.const(keys), ops.const(values)]
        attrs = {"key_dtype": columns[0].dtype, "value_dtype": columns[1].dtype}
        attrs["shared_name"] = f"strings_{len(initializer.effects)}"
        filled, read = (ops.emit("HashTableV2", [], "resource", (), **attrs) for _ in range(2))
        initializer.effects.append(Node("LookupTableImportV2", [filled, *columns], [("resource", ())]))
        default = ops.const(b"" if values.dtype == object else 0, columns[1].dtype)
        return ops.emit("LookupTableFindV2", [read, wanted, default], default.dtype, wanted.inferred_shape)


def _replaced(text: Value, changes: Sequence[tuple[str, str]]) -> Value:
    """Each change splits at any of some characters, and joins with a string.

    An empty string would have no pieces, and vanish. So each string has a mark at its end meanwhile.
    """
    mark = next(each for each in map(chr, range(128)) if all(each not in old for old, _ in changes))
    count, marked = ops.product(ops.sizes(text)), _appended(ops.reshape(text, [-1]), mark)
    for old, new in changes:
        indices, pieces, _ = _split(marked, old)
        marked = _joined(pieces, sparse.splits_of(ops.cast(sparse.column(indices, 0), "int32"), count), new)
    # The last piece is what follows the mark. It is joined by itself, and sliced off.
    indices, pieces, _ = _split(marked, mark)
    ends = ops.slice_(sparse.splits_of(ops.cast(sparse.column(indices, 0), "int32"), count), [1], [-1])
    splits = ops.concat([ops.vector([0]), ops.reshape(ops.add(ops.reshape(ends, [-1, 1]), np.array([-1, 0])), [-1])], 0)
    return ops.reshape(
        ops.slice_(ops.reshape(_joined(pieces, splits, mark), [-1, 2]), [0, 0], [-1, 1]), ops.sizes(text)
    )


def _split(texts: Value, characters: str, skip_empty: bool = False) -> list[Value]:
    results = [("int64", (None, 2)), ("string", (None,)), ("int64", (2,))]
    return Node(
        "StringSplit", [texts, ops.const(characters.encode(), "string")], results, {"skip_empty": skip_empty}
    ).outputs


def _joined(pieces: Value, splits: Value, separator: str) -> Value:
    return _grams(pieces, splits, separator=separator, ngram_widths=[WHOLE_ROW], right_pad="", pad_width=0)


def _appended(texts: Value, end: str) -> Value:
    splits = ops.count(0, ops.add(ops.scalar(sparse.length(texts)), 1))
    return _grams(texts, splits, separator="", ngram_widths=[3], right_pad=end, pad_width=1)


def _grams(pieces: Value, splits: Value, **attrs: object) -> Value:
    results = [("string", (None,)), ("int32", splits.shape)]
    return Node(
        "StringNGrams", [pieces, splits], results, attrs | {"left_pad": "", "preserve_short_sequences": True}
    ).output
