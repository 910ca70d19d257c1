"""The last changes to a model of LiteRT's ops, once it is known how each weight is stored."""

from coldchain.graph import constants, ops, rewriting
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.rewriting import rewrite
from coldchain.targets.tflite import tensors, trained, versions
from coldchain.targets.tflite.builtins import ACTIVATION, VALID, type_code
from coldchain.targets.tflite.options import Profile
from coldchain.targets.tflite.tensors import UNIT, like, on_grid, twin
from coldchain.targets.tflite.weights import embedding_lookup

SMALLEST_TABLE = 1024  # numbers


def finished(model: Model, profile: Profile) -> Model:
    @rewrite("tfl.FULLY_CONNECTED", "tfl.EMBEDDING_LOOKUP")
    def for_older_runtimes(node: Node) -> Value | None:
        if versions.release(node) <= profile.oldest or node.inputs[1].dtype != "int8":
            return None
        if node.op == "tfl.EMBEDDING_LOOKUP":
            return _gathered_then_scaled(node)
        return _as_convolution(node) if node.output.dtype == "int8" else _multiplied_then_scaled(node)

    rewriting.apply(model, [table_lookup, round_trip, for_older_runtimes])
    versions.refuse_newer(model, profile.oldest)
    return model


@rewrite(trained.OP)
def round_trip(node: Node) -> Value:
    """A trained range among floats. The delegates have these two ops, and not that one."""
    return like(node.output, "tfl.DEQUANTIZE", [on_grid("tfl.QUANTIZE", node.inputs, node.output, trained.grid(node))])


@rewrite("tfl.GATHER")
def table_lookup(node: Node) -> Value | None:
    """Other tools know an embedding table by this op."""
    table, ids = node.inputs
    is_table = table.dtype == "float32" and constants.is_constant(table) and (table.size or 0) >= SMALLEST_TABLE
    if not is_table or table.rank != 2 or node.attrs["axis"] % 2 or node.attrs["batchDims"] or ids.dtype != "int32":
        return None
    return embedding_lookup(node.output, table, ids) if node.output.shape.count(None) <= 1 else None


def _scales(weight: Value) -> Value:
    grid = tensors.grid_of(weight)
    assert grid
    return tensors.small(grid.scales, "float32")


def _multiplied_then_scaled(dense: Node) -> Value:
    """x (s w)ᵀ + b = (x wᵀ) s + b: the same sums, from a kernel that has one scale for all of w."""
    x, weight, *bias = dense.inputs
    activation = {ACTIVATION: dense.attrs.get(ACTIVATION, 0)}
    sums = like(dense.output, dense.op, [x, twin(weight, weight.shape, UNIT)], dense.attrs | {ACTIVATION: 0})
    scaled = like(dense.output, "tfl.MUL", [sums, _scales(weight)], {} if bias else dict(activation))
    return like(dense.output, "tfl.ADD", [scaled, *bias], dict(activation)) if bias else scaled


def _gathered_then_scaled(lookup: Node) -> Value:
    ids, table = lookup.inputs
    codes = ops.emit("tfl.GATHER", [twin(table, table.shape, UNIT), ids], "int8", lookup.output.shape, axis=0)
    picked = ops.emit("tfl.GATHER", [_scales(table), ids], "float32", ids.shape, axis=0)
    codes.node.attrs["batchDims"] = picked.node.attrs["batchDims"] = 0
    rows = like(lookup.output, "tfl.DEQUANTIZE", [tensors.encoded(codes.node, UNIT)])
    return like(lookup.output, "tfl.MUL", [rows, tensors.reshaped(picked, (ids.size, 1))])


def _as_convolution(dense: Node) -> Value:
    """Convolutions had a scale for each channel long before dense layers did."""
    (x, weight, bias), result = dense.inputs, dense.output
    (outputs, inputs), rows = weight.shape, x.size and x.size // (weight.shape[1] or 1)
    kernel = twin(weight, (outputs, 1, 1, inputs), tensors.grid_of(weight))
    options = {"padding": VALID, "strideH": 1, "strideW": 1, ACTIVATION: dense.attrs.get(ACTIVATION, 0)}
    operands = [tensors.reshaped(x, (1, rows, 1, inputs)), kernel, bias]
    pixels = Node("tfl.CONV_2D", operands, [("int8", (1, rows, 1, outputs))], options, dense.name)
    grid = tensors.grid_of(result)
    if result.shape.count(None) <= 1:
        return tensors.reshaped(tensors.encoded(pixels, grid), result.shape)
    sizes = ops.emit("tfl.SHAPE", [x], "int32", (x.rank,), outType=type_code("int32"))
    sizes = ops.emit(
        "tfl.ADD", [sizes, ops.vector([0] * (x.rank - 1) + [(outputs or 0) - (inputs or 0)])], "int32", (x.rank,)
    )
    return tensors.encoded(Node("tfl.RESHAPE", [tensors.encoded(pixels, grid), sizes], [("int8", result.shape)]), grid)
