"""Matrix products. wasm has vector code for one untransposed matrix times another, and is 15 times slower otherwise."""

import math

from coldchain.graph import constants, ops
from coldchain.graph.decompositions.compounds import untransposed
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Rewrite, rewrite
from coldchain.graph.table import VIEWS
from coldchain.quantization.weights import tied_tables
from coldchain.targets.tfjs.rewrites.guards import guard, raw

FEW_PRODUCTS = 2**15  # the slow kernel does as many in the time that the ops around a fast one take


def share_tied_tables(model: Model) -> Rewrite:
    table_of = tied_tables(model)

    @rewrite("MatMul")
    def tied_table_on_the_left(node: Node) -> Value | None:
        """x E' = (E x')', so that an embedding table that also gives the logits is stored once."""
        x, right = untransposed(node)
        table = table_of(right)
        return (
            ops.flipped(ops.matmul(table, ops.flipped(x)))
            if table and (table.size or 0) * 4 >= ops.LARGE_BYTES
            else None
        )

    return tied_table_on_the_left


@rewrite("MatMul")
def transpose_beforehand(node: Node) -> Value | None:
    a, b = untransposed(node)
    return None if [a, b] == node.inputs else ops.matmul(a, b)


@guard("BatchMatMulV2", dtype="float32")
def batched_product(node: Node) -> Value:
    a, b = untransposed(node)
    if set(b.shape[:-2]) <= {1}:
        return _by_one_matrix(a, b, node.output.rank)
    a, b = _with_whole_batch(a, b), _with_whole_batch(b, a)
    if b.shape[-1] == 1:
        return ops.reduce("Sum", ops.mul(a, ops.flipped(b)), [a.rank - 1], keep_dims=True)
    if a.shape[-2] == 1 or (a.size or math.inf) * (b.shape[-1] or math.inf) < FEW_PRODUCTS:
        return raw(ops.matmul(a, b))
    return _as_depthwise_convolution(a, b)


@guard("MatMul", "BatchMatMulV2", "_FusedMatMul")
def copy_reshaped_right_side(node: Node) -> Value | None:
    """wasm caches the packed right side by its memory, which a reshape shares with tensors of other shapes."""
    a, b, *bias = node.inputs
    if b.op not in VIEWS or constants.is_constant(b):
        return None
    return rebuilt(node, [a, ops.emit("Identity", [b], b.dtype, b.inferred_shape), *bias]).output


def _by_one_matrix(a: Value, b: Value, rank: int) -> Value:
    *rows, depth = ops.sizes(a)
    columns = ops.sizes(b)[-1]
    product = ops.matmul(ops.reshape(a, [-1, depth]), ops.reshape(b, [depth, columns]))
    return ops.reshape(product, [*[1] * (rank - a.rank), *rows, columns])


def _with_whole_batch(x: Value, other: Value) -> Value:
    """TF.js broadcasts batches by cycling through them, which is right for leading axes only."""
    own, others = ([1] * (max(x.rank, other.rank) - each.rank) + ops.sizes(each) for each in (x, other))
    batch = [theirs if mine == 1 else mine for mine, theirs in zip(own[:-2], others[:-2], strict=True)]
    return x if len(own) == x.rank and batch == own[:-2] else ops.broadcast_to(x, [*batch, *own[-2:]])


def _as_depthwise_convolution(a: Value, b: Value) -> Value:
    """y[m, (c, n)] = sum over k of a[m, k, c] b[k, c, n]: each batch is a channel, and the window spans k."""
    rank = a.rank
    image = ops.transpose(a, [rank - 2, rank - 1, *range(rank - 2)])
    kernel = ops.transpose(b, [rank - 2, *range(rank - 2), rank - 1])
    rows, depth, *batch = ops.sizes(image)
    columns = ops.sizes(kernel)[-1]
    image, kernel = ops.reshape(image, [1, rows, depth, -1]), ops.reshape(kernel, [1, depth, -1, columns])
    channels = kernel.shape[2] and kernel.shape[3] and kernel.shape[2] * kernel.shape[3]
    shape = (1, image.shape[1], 1, channels)
    result = ops.emit("DepthwiseConv2dNative", [image, kernel], "float32", shape, strides=[1] * 4, padding="VALID")
    return ops.transpose(ops.reshape(result, [rows, *batch, columns]), [*range(1, rank - 1), 0, rank - 1])


REWRITES = [transpose_beforehand, batched_product]
