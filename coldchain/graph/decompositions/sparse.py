"""Ops on sparse and ragged tensors, and on sorted segments, in gathers and scatters."""

from coldchain.graph import constants, ops
from coldchain.graph.decompositions.elementwise import equal, filled, less, maximum, minimum, sqrt
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import Size, add, cast, elementwise, gather, mul, sub
from coldchain.graph.rewriting import Replacement, rewrite

SEGMENTS = [f"SparseSegment{kind}{end}" for kind in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments")]


def length(x: Value) -> Size:
    return ops.sizes(x)[0]


def column(x: Value, index: int) -> Value:
    return ops.reshape(ops.slice_(x, [0, index], [-1, 1]), [-1])


def positions(mask: Value) -> Value:
    """Where a vector is true."""
    return cast(ops.reshape(ops.emit("Where", [mask], "int64", (None, 1)), [-1]), "int32")


def counts(ids: Value, size: Size) -> Value:
    """How often each of `size` ids occurs."""
    return _summed(filled(ids, 1), ids, size)


def splits_of(rows: Value, count: Size) -> Value:
    """Where each row starts among sorted row ids, and where the last ends."""
    return _running(counts(add(rows, 1), add(ops.scalar(count), 1)))


def _summed(terms: Value, ids: Value, size: Size) -> Value:
    """One more row takes one more term, as wasm leaves a sum of no terms unwritten. It also takes ids of `size`."""
    inner, widths = ops.sizes(terms)[1:], [[0, int(axis == 0)] for axis in range(terms.rank)]
    shape = [add(size, 1) if isinstance(size, Value) else size + 1, *inner]
    rows = ops.reshape(ops.concat([ids, ops.vector([size])], 0), [-1, 1])
    padded = ops.apply("Pad", terms, ops.const(widths, "int32"))
    total = ops.emit("ScatterNd", [rows, padded, ops.vector(shape)], terms.dtype, ops.shape_from(shape))
    return ops.slice_(total, [0] * total.rank, [size, *[-1] * len(inner)])


def _running(x: Value) -> Value:
    return ops.apply("Cumsum", x, ops.scalar(0), exclusive=False, reverse=False)


def _rows_of(splits: Value, count: Size) -> Value:
    """The row of each of `count` values."""
    ends = ops.slice_(splits, [1], [-1])
    return ops.slice_(_running(counts(ends, add(ops.scalar(count), 1))), [0], [count])


def _spans(splits: Value) -> tuple[Value, Value]:
    return ops.slice_(splits, [0], [sub(ops.scalar(length(splits)), 1)]), ops.slice_(splits, [1], [-1])


def _largest(x: Value, least: int) -> Value:
    return ops.reduce("Max", ops.concat([x, ops.vector([least])], 0), [0])


def _per_row(vector: Value, like: Value) -> Value:
    return ops.reshape(vector, [-1, *[1] * (like.rank - 1)])


@rewrite("RaggedTensorToTensor")
def ragged_to_dense(node: Node) -> Value | None:
    """Each row is a gather from the values, after which the default stands."""
    shape, values, default, *partition = node.inputs
    if node.attrs["row_partition_types"] == ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]:
        splits = splits_of(cast(partition[1], "int32"), ops.reshape(cast(partition[0], "int32"), []))
    elif node.attrs["row_partition_types"] == ["ROW_SPLITS"]:
        splits = cast(partition[0], "int32")
    else:
        return None
    wanted = [-1, -1] if constants.scalar(shape) == -1 else constants.integers(shape)
    if (
        wanted is None
        or wanted[0] >= 0
        or any(size not in (-1, own) for size, own in zip(wanted[2:], values.shape[1:], strict=False))
    ):
        return None
    starts, ends = (ops.reshape(x, [-1, 1]) for x in _spans(splits))
    places = add(
        starts, ops.count(0, _largest(ops.reshape(sub(ends, starts), [-1]), 0) if wanted[1] < 0 else wanted[1])
    )
    filler = ops.broadcast_to(default, [1, *ops.sizes(values)[1:]]) if values.rank > 1 else ops.reshape(default, [1])
    return gather(ops.concat([values, filler], 0), ops.select(less(places, ends), places, length(values)))


@rewrite("RaggedTensorToSparse")
def ragged_to_sparse(node: Node) -> Replacement:
    *partition, values = node.inputs
    if len(partition) != 1 or values.rank != 1:
        return None
    splits = cast(partition[0], "int32")
    rows, (starts, ends) = _rows_of(splits, length(values)), _spans(splits)
    indices = ops.apply("Pack", rows, sub(ops.count(0, length(values)), gather(splits, rows)), axis=1)
    return [cast(indices, "int64"), values, cast(ops.vector([length(ends), _largest(sub(ends, starts), 0)]), "int64")]


@rewrite("RaggedBincount")
def count_in_rows(node: Node) -> Value:
    """One more bin in each row takes the values that are too large."""
    splits, values, size, weights = node.inputs
    splits, dtype = cast(splits, "int32"), node.output.dtype
    bins: Size = (constants.integers(size) or [0])[0] or cast(size, "int32")
    rows, width = sub(ops.scalar(length(splits)), 1), add(ops.scalar(bins), 1)
    ids = add(mul(_rows_of(splits, length(values)), width), cast(minimum(values, cast(size, values.dtype)), "int32"))
    terms = filled(cast(ids, dtype), 1) if weights.size == 0 else weights
    total = ops.slice_(ops.reshape(_summed(terms, ids, mul(rows, width)), [rows, width]), [0, 0], [-1, bins])
    return minimum(total, 1) if node.attrs.get("binary_output") else total


@rewrite("SegmentSum", "SegmentMean", *SEGMENTS)
def by_segment(node: Node) -> Value:
    if node.op in SEGMENTS:
        table, indices, ids, *given = node.inputs
        terms = gather(table, indices)
    else:
        (terms, ids), given = node.inputs, []
    ids = cast(ids, "int32")
    size = cast(given[0], "int32") if given else add(_largest(ids, -1), 1)
    total = _summed(terms, ids, size)
    if "Sum" in node.op:
        return total
    members = _per_row(cast(maximum(counts(ids, size), 1), total.dtype), total)
    return ops.div(total, sqrt(members) if "SqrtN" in node.op else members)


@rewrite("SparseTensorDenseMatMul")
def sparse_product(node: Node) -> Value:
    indices, values, shape, dense = node.inputs
    outer = int(node.attrs.get("adjoint_a", False))
    rows, inner = (cast(column(indices, index), "int32") for index in (outer, 1 - outer))
    terms = mul(gather(ops.flipped(dense) if node.attrs.get("adjoint_b") else dense, inner), _per_row(values, dense))
    return _summed(terms, rows, ops.items(shape, [None, None])[outer])


@rewrite("SparseReshape")
def sparse_reshape(node: Node) -> Replacement:
    """Through each element's position in the flattened tensor."""
    indices, old, new = node.inputs
    if old.size is None or new.size is None:
        return None
    missing = elementwise(
        "FloorDiv", ops.reduce("Prod", old, [0]), maximum(ops.reduce("Prod", elementwise("Abs", new), [0]), 1)
    )
    new = ops.select(less(new, 0), missing, new)
    flat = ops.const(0, "int64")
    for axis in range(old.size):
        flat = add(mul(flat, gather(old, ops.scalar(axis))), column(indices, axis))
    places: list[Value] = []
    for axis in reversed(range(1, node.outputs[1].size or 0)):
        size = maximum(gather(new, ops.scalar(axis)), 1)
        places, flat = [elementwise("FloorMod", flat, size), *places], elementwise("FloorDiv", flat, size)
    return [ops.apply("Pack", flat, *places, axis=1), new]


@rewrite("SparseFillEmptyRows")
def fill_empty_rows(node: Node) -> Replacement:
    """An entry for each empty row is appended, and all are sorted by row."""
    indices, values, shape, default = node.inputs
    if not (rank := shape.size):
        return None
    given = cast(column(indices, 0), "int32")
    is_empty = equal(counts(given, ops.items(shape, [None] * rank)[0]), 0)
    empty = positions(is_empty)
    added = mul(ops.reshape(cast(empty, "int64"), [-1, 1]), ops.const([1, *[0] * (rank - 1)], "int64"))
    order = _ascending(ops.concat([given, empty], 0))
    sources = minimum(order, length(given))
    return [
        gather(ops.concat([indices, added], 0), order),
        gather(ops.concat([values, ops.reshape(default, [1])], 0), sources),
        is_empty,
        cast(ops.slice_(_ascending(order), [0], [length(given)]), "int64"),
    ]


def _ascending(keys: Value) -> Value:
    """The stable order."""
    operands = [sub(0, keys), ops.scalar(length(keys))]
    return Node("TopKV2", operands, [("int32", keys.shape)] * 2, {"sorted": True}).outputs[1]


@rewrite("Bincount", "DenseBincount")
def count_all(node: Node) -> Value | None:
    x, size, weights = node.inputs
    if node.op == "DenseBincount" and x.rank != 1:
        return None
    ids = cast(minimum(ops.reshape(x, [-1]), cast(size, x.dtype)), "int32")
    terms = filled(cast(ids, node.output.dtype), 1) if weights.size == 0 else ops.reshape(weights, [-1])
    total = _summed(terms, ids, (constants.integers(size) or [0])[0] or cast(size, "int32"))
    return minimum(total, 1) if node.attrs.get("binary_output") else total


@rewrite("Roll")
def roll(node: Node) -> Value | None:
    x, shifts, axes = node.inputs[0], ops.reshape(node.inputs[1], [-1]), constants.integers(node.inputs[2])
    if axes is None:
        return None
    for axis, shift in zip(axes, ops.items(shifts, [None] * len(axes)), strict=True):
        size = ops.sizes(x)[axis]
        x = gather(x, elementwise("FloorMod", sub(ops.count(0, size), shift), size), axis % x.rank)
    return x


REWRITES = [
    *(ragged_to_dense, ragged_to_sparse, count_in_rows, by_segment, sparse_product, sparse_reshape),
    *(fill_empty_rows, count_all, roll),
]
