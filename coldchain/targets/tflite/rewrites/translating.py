"""TensorFlow ops that LiteRT has under another name."""

from collections.abc import Callable
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from coldchain.graph import constants, ops, shapes
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement
from coldchain.targets.tflite.builtins import type_code
from coldchain.targets.tflite.rewrites import at_run_time, instead

Options = Callable[[Node], dict[str, Any]]


def _from(**sources: tuple[str, Any]) -> Options:
    """Each option is an attribute under another name, or that attribute's default."""
    return lambda node: {option: node.attrs.get(*source) for option, source in sources.items()}


def _result_type(option: str) -> Options:
    return lambda node: {option: type_code(node.outputs[-1].dtype)}


REDUCER = _from(keepDims=("keep_dims", False))
RESIZER = _from(alignCorners=("align_corners", False), halfPixelCenters=("half_pixel_centers", False))
MASKS = _from(
    beginMask=("begin_mask", 0),
    endMask=("end_mask", 0),
    ellipsisMask=("ellipsis_mask", 0),
    newAxisMask=("new_axis_mask", 0),
    shrinkAxisMask=("shrink_axis_mask", 0),
)

# The same operands, and no options.
RENAMED = {
    **{op: op.upper() for op in ("Abs", "Atan2", "Bitcast", "Cast", "Ceil", "Cos", "Div", "Elu", "Equal", "Fill")},
    **{op: op.upper() for op in ("Floor", "Greater", "Imag", "Less", "Mul", "Neg", "Pad", "PadV2", "Pow", "Range")},
    **{op: op.upper() for op in ("Real", "Relu", "Relu6", "Reshape", "Round", "Sign", "Sin", "Slice", "Sqrt")},
    **{op: op.upper() for op in ("Square", "Sub", "Tanh", "Tile", "Transpose", "Where")},
    **{op: op.upper() for op in ("Maximum", "Minimum")},
    "AddV2": "ADD",
    "BatchToSpaceND": "BATCH_TO_SPACE_ND",
    "BitwiseXor": "BITWISE_XOR",
    "BroadcastArgs": "BROADCAST_ARGS",
    "BroadcastTo": "BROADCAST_TO",
    "ComplexAbs": "COMPLEX_ABS",
    "ExpandDims": "EXPAND_DIMS",
    "FloorDiv": "FLOOR_DIV",
    "FloorMod": "FLOOR_MOD",
    "GatherNd": "GATHER_ND",
    "GreaterEqual": "GREATER_EQUAL",
    "LessEqual": "LESS_EQUAL",
    "LogicalAnd": "LOGICAL_AND",
    "LogicalNot": "LOGICAL_NOT",
    "LogicalOr": "LOGICAL_OR",
    "LogSoftmax": "LOG_SOFTMAX",
    "NotEqual": "NOT_EQUAL",
    "RealDiv": "DIV",
    "ReverseV2": "REVERSE_V2",
    "RightShift": "RIGHT_SHIFT",
    "Rint": "ROUND",
    "ScatterNd": "SCATTER_ND",
    "SelectV2": "SELECT_V2",
    "Sigmoid": "LOGISTIC",
    "SpaceToBatchND": "SPACE_TO_BATCH_ND",
    "SquaredDifference": "SQUARED_DIFFERENCE",
    "TopKV2": "TOPK_V2",
    "TruncateDiv": "DIV",
    "UnsortedSegmentMax": "UNSORTED_SEGMENT_MAX",
    "UnsortedSegmentMin": "UNSORTED_SEGMENT_MIN",
    "UnsortedSegmentProd": "UNSORTED_SEGMENT_PROD",
    "UnsortedSegmentSum": "UNSORTED_SEGMENT_SUM",
}

# The same operands.
WITH_OPTIONS: dict[str, tuple[str, Options]] = {
    "All": ("REDUCE_ALL", REDUCER),
    "Any": ("REDUCE_ANY", REDUCER),
    "ArgMax": ("ARG_MAX", _result_type("outputType")),
    "ArgMin": ("ARG_MIN", _result_type("outputType")),
    "Bucketize": ("BUCKETIZE", _from(boundaries=("boundaries", []))),
    "Cumsum": ("CUMSUM", _from(exclusive=("exclusive", False), reverse=("reverse", False))),
    "DepthToSpace": ("DEPTH_TO_SPACE", _from(blockSize=("block_size", 1))),
    "LeakyRelu": ("LEAKY_RELU", _from(alpha=("alpha", 0.2))),
    "LRN": (
        "LOCAL_RESPONSE_NORMALIZATION",
        _from(radius=("depth_radius", 5), bias=("bias", 1.0), alpha=("alpha", 1.0), beta=("beta", 0.5)),
    ),
    "Max": ("REDUCE_MAX", REDUCER),
    "Mean": ("MEAN", REDUCER),
    "Min": ("REDUCE_MIN", REDUCER),
    "MirrorPad": ("MIRROR_PAD", lambda node: {"mode": getattr(schema.MirrorPadMode, node.attrs["mode"])}),
    "OneHot": ("ONE_HOT", _from(axis=("axis", -1))),
    "Pack": ("PACK", lambda node: {"valuesCount": len(node.inputs), "axis": node.attrs.get("axis", 0)}),
    "Prod": ("REDUCE_PROD", REDUCER),
    "ResizeBilinear": ("RESIZE_BILINEAR", RESIZER),
    "ResizeNearestNeighbor": ("RESIZE_NEAREST_NEIGHBOR", RESIZER),
    "ReverseSequence": ("REVERSE_SEQUENCE", _from(seqDim=("seq_dim", 0), batchDim=("batch_dim", 0))),
    "Shape": ("SHAPE", _result_type("outType")),
    "Softmax": ("SOFTMAX", lambda node: {"beta": 1.0}),
    "SpaceToDepth": ("SPACE_TO_DEPTH", _from(blockSize=("block_size", 1))),
    "SparseToDense": ("SPARSE_TO_DENSE", _from(validateIndices=("validate_indices", True))),
    "Split": ("SPLIT", lambda node: {"numSplits": len(node.outputs)}),
    "SplitV": ("SPLIT_V", lambda node: {"numSplits": len(node.outputs)}),
    "Squeeze": ("SQUEEZE", _from(squeezeDims=("squeeze_dims", []))),
    "StridedSlice": ("STRIDED_SLICE", MASKS),
    "Sum": ("SUM", REDUCER),
    "Unique": ("UNIQUE", _result_type("idxOutType")),
    "Unpack": ("UNPACK", lambda node: {"num": len(node.outputs), "axis": node.attrs.get("axis", 0)}),
}


@at_run_time(*RENAMED, *WITH_OPTIONS)
def translate(node: Node) -> Replacement:
    if node.attrs.get("data_format", "NHWC") != "NHWC":
        return None
    if node.op in RENAMED:
        return instead(node, RENAMED[node.op], node.inputs)
    op, options = WITH_OPTIONS[node.op]
    return instead(node, op, node.inputs, **options(node))


@at_run_time("ConcatV2", "GatherV2")
def axis_as_option(node: Node) -> Replacement:
    *operands, axis = node.inputs
    if not (axes := constants.integers(axis)):
        return None
    if node.op == "ConcatV2":
        return instead(node, "CONCATENATION", operands, axis=axes[0])
    return instead(node, "GATHER", operands, axis=axes[0], batchDims=node.attrs.get("batch_dims", 0))


@at_run_time("MatMul", "BatchMatMulV2")
def matrix_product(node: Node) -> Replacement:
    """A dense layer is FULLY_CONNECTED, whose weights are [outputs, inputs]."""
    a, b = node.inputs
    flip_a, flip_b = shapes.flips(node.attrs)
    if constants.is_constant(b) and b.rank == 2 and b.size:
        operands = [_flipped(a) if flip_a else a, b if flip_b else _flipped(b)]
        return instead(node, "FULLY_CONNECTED", operands, keepNumDims=node.op != "MatMul")
    return instead(node, "BATCH_MATMUL", [a, b], adjX=flip_a, adjY=flip_b)


def _flipped(x: Value) -> Value:
    """Undoing a transpose lets tied weights share their bytes."""
    permutation = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    if x.op == "Transpose" and constants.integers(x.node.inputs[1]) == permutation:
        return x.node.inputs[0]
    return ops.transpose(x, permutation)


OPS = {*RENAMED, *WITH_OPTIONS, "Rsqrt"}
"""What LiteRT has a kernel for, or `arithmetic` a way to."""
REWRITES = [translate, axis_as_option, matrix_product]
