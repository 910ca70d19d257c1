"""TensorFlow ops that LiteRT has under another name."""

from collections.abc import Callable
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from pydantic.alias_generators import to_camel

from coldchain.graph import constants, ops, shapes
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.builtins import BUILTINS, letters, type_code
from coldchain.targets.tflite.rewrites import at_run_time

Options = Callable[[Node], dict[str, Any]]

RENAMED_OPTIONS = {"depth_radius": "radius"}


def _from(**defaults: Any) -> Options:
    """Each option is one of these attributes, or its default, under the schema's spelling."""
    options = {name: RENAMED_OPTIONS.get(name) or to_camel(name) for name in defaults}
    return lambda node: {option: node.attrs.get(name, defaults[name]) for name, option in options.items()}


def _result_type(option: str) -> Options:
    return lambda node: {option: type_code(node.outputs[-1].dtype)}


REDUCER = _from(keep_dims=False)
RESIZER = _from(align_corners=False, half_pixel_centers=False)
MASKS = _from(begin_mask=0, end_mask=0, ellipsis_mask=0, new_axis_mask=0, shrink_axis_mask=0)

_BY_LETTERS = {letters(op): op for op in BUILTINS}
SPELT_ALIKE = (
    "Abs Atan2 BatchToSpaceND Bitcast BitwiseXor BroadcastArgs BroadcastTo Cast Ceil ComplexAbs Cos Div Elu Equal "
    "ExpandDims Fill Floor FloorDiv FloorMod GatherNd Greater GreaterEqual Imag Less LessEqual LogicalAnd LogicalNot "
    "LogicalOr LogSoftmax Maximum Minimum Mul Neg NotEqual Pad PadV2 Pow Range Real Relu Relu6 Reshape ReverseV2 "
    "RightShift Round ScatterNd SelectV2 Sign Sin Slice SpaceToBatchND Sqrt Square SquaredDifference Sub Tanh Tile "
    "TopKV2 Transpose UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum Where"
)
# The same operands, and no options.
RENAMED = {
    **{op: _BY_LETTERS[letters(op)] for op in SPELT_ALIKE.split()},
    "AddV2": "tfl.ADD",
    "RealDiv": "tfl.DIV",
    "Rint": "tfl.ROUND",
    "Sigmoid": "tfl.LOGISTIC",
    "TruncateDiv": "tfl.DIV",
}

# The same operands.
WITH_OPTIONS: dict[str, tuple[str, Options]] = {
    "All": ("tfl.REDUCE_ALL", REDUCER),
    "Any": ("tfl.REDUCE_ANY", REDUCER),
    "ArgMax": ("tfl.ARG_MAX", _result_type("outputType")),
    "ArgMin": ("tfl.ARG_MIN", _result_type("outputType")),
    "Bucketize": ("tfl.BUCKETIZE", _from(boundaries=[])),
    "Cumsum": ("tfl.CUMSUM", _from(exclusive=False, reverse=False)),
    "DepthToSpace": ("tfl.DEPTH_TO_SPACE", _from(block_size=1)),
    "LeakyRelu": ("tfl.LEAKY_RELU", _from(alpha=0.2)),
    "LRN": ("tfl.LOCAL_RESPONSE_NORMALIZATION", _from(depth_radius=5, bias=1.0, alpha=1.0, beta=0.5)),
    "Max": ("tfl.REDUCE_MAX", REDUCER),
    "Mean": ("tfl.MEAN", REDUCER),
    "Min": ("tfl.REDUCE_MIN", REDUCER),
    "MirrorPad": ("tfl.MIRROR_PAD", lambda node: {"mode": getattr(schema.MirrorPadMode, node.attrs["mode"])}),
    "OneHot": ("tfl.ONE_HOT", _from(axis=-1)),
    "Pack": ("tfl.PACK", lambda node: {"valuesCount": len(node.inputs), "axis": node.attrs.get("axis", 0)}),
    "Prod": ("tfl.REDUCE_PROD", REDUCER),
    "ResizeBilinear": ("tfl.RESIZE_BILINEAR", RESIZER),
    "ResizeNearestNeighbor": ("tfl.RESIZE_NEAREST_NEIGHBOR", RESIZER),
    "ReverseSequence": ("tfl.REVERSE_SEQUENCE", _from(seq_dim=0, batch_dim=0)),
    "Shape": ("tfl.SHAPE", _result_type("outType")),
    "Softmax": ("tfl.SOFTMAX", lambda node: {"beta": 1.0}),
    "SpaceToDepth": ("tfl.SPACE_TO_DEPTH", _from(block_size=1)),
    "SparseToDense": ("tfl.SPARSE_TO_DENSE", _from(validate_indices=True)),
    "Split": ("tfl.SPLIT", lambda node: {"numSplits": len(node.outputs)}),
    "SplitV": ("tfl.SPLIT_V", lambda node: {"numSplits": len(node.outputs)}),
    "Squeeze": ("tfl.SQUEEZE", _from(squeeze_dims=[])),
    "StridedSlice": ("tfl.STRIDED_SLICE", MASKS),
    "Sum": ("tfl.SUM", REDUCER),
    "Unique": ("tfl.UNIQUE", _result_type("idxOutType")),
    "Unpack": ("tfl.UNPACK", lambda node: {"num": len(node.outputs), "axis": node.attrs.get("axis", 0)}),
}


@at_run_time(*RENAMED, *WITH_OPTIONS)
def translate(node: Node) -> Replacement:
    if node.attrs.get("data_format", "NHWC") != "NHWC":
        return None
    if node.op in RENAMED:
        return rebuilt(node, node.inputs, op=RENAMED[node.op]).outputs
    op, options = WITH_OPTIONS[node.op]
    return rebuilt(node, node.inputs, op=op, **options(node)).outputs


@at_run_time("ConcatV2", "GatherV2")
def axis_as_option(node: Node) -> Replacement:
    *operands, axis = node.inputs
    if not (axes := constants.integers(axis)):
        return None
    if node.op == "ConcatV2":
        return rebuilt(node, operands, op="tfl.CONCATENATION", axis=axes[0]).outputs
    return rebuilt(node, operands, op="tfl.GATHER", axis=axes[0], batchDims=node.attrs.get("batch_dims", 0)).outputs


@at_run_time("MatMul", "BatchMatMulV2")
def matrix_product(node: Node) -> Replacement:
    """A dense layer is FULLY_CONNECTED, whose weights are [outputs, inputs]."""
    a, b = node.inputs
    flip_a, flip_b = shapes.flips(node.attrs)
    if constants.is_constant(b) and b.rank == 2 and b.size:
        operands = [_flipped(a) if flip_a else a, b if flip_b else _flipped(b)]
        return rebuilt(node, operands, op="tfl.FULLY_CONNECTED", keepNumDims=node.op != "MatMul").outputs
    return rebuilt(node, [a, b], op="tfl.BATCH_MATMUL", adjX=flip_a, adjY=flip_b).outputs


def _flipped(x: Value) -> Value:
    """Undoing a transpose lets tied weights share their bytes."""
    permutation = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    if x.op == "Transpose" and constants.integers(x.node.inputs[1]) == permutation:
        return x.node.inputs[0]
    return ops.transpose(x, permutation)


OPS = {*RENAMED, *WITH_OPTIONS, "Rsqrt"}
"""What LiteRT has a kernel for, or `arithmetic` a way to."""
REWRITES = [translate, axis_as_option, matrix_product]
