"""The builtin ops that we write: each one's table of options, and the types that LiteRT's kernel takes."""

from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema

from coldchain.graph.ir import Node

FLOAT = ("float32",)
BOOL = ("bool",)
NUMBERS = ("float32", "int32")
WIDE = (*NUMBERS, "int64")
BYTES = (*WIDE, "int8", "uint8")
PLAIN = (*BYTES, "int16", "bool")
TEXT = (*PLAIN, "string")
BITS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
CASTABLE = (*PLAIN, "uint16", "uint32", "float16", "bfloat16", "float64", "complex64")
STORABLE = (*CASTABLE, "uint64", "string", "resource")

PREFIX = "tfl."  # of an op in our graph. A file has the rest of the name.
ACTIVATION = "fusedActivationFunction"
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID


@dataclass(frozen=True)
class Builtin:
    dtypes: tuple[str, ...]
    options: str = ""  # the schema's table, without "Options"
    operand: int = 0  # the one whose type picks the kernel


def spelt(names: str) -> list[str]:
    return [PREFIX + name for name in names.split()]


def _each(names: str, builtin: Builtin) -> dict[str, Builtin]:
    return dict.fromkeys(spelt(names), builtin)


BUILTINS = {
    **_each("CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOG_SOFTMAX LOGISTIC RELU RELU6 ROUND", Builtin(FLOAT)),
    **_each("RSQRT SIN SQRT SQUARE TANH ATAN2 NON_MAX_SUPPRESSION_V4", Builtin(FLOAT)),
    **_each("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", Builtin(BOOL)),
    **_each("ABS FLOOR_DIV POW SIGN SQUARED_DIFFERENCE", Builtin(NUMBERS)),
    **_each("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM", Builtin(NUMBERS)),
    **_each("FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM NEG RANGE", Builtin(WIDE)),
    **_each("BROADCAST_ARGS PAD PADV2 TOPK_V2", Builtin(WIDE)),
    **_each("EQUAL NOT_EQUAL", Builtin((*WIDE, "bool", "string"))),
    **_each("BROADCAST_TO REVERSE_V2 TRANSPOSE", Builtin(PLAIN)),
    **_each("GATHER_ND SLICE TILE", Builtin(TEXT)),
    **_each("EXPAND_DIMS RESHAPE", Builtin(STORABLE)),
    **_each("BITWISE_XOR RIGHT_SHIFT", Builtin(BITS)),
    **_each("COMPLEX_ABS IMAG REAL", Builtin(("complex64",))),
    **_each("HASHTABLE_FIND HASHTABLE_IMPORT", Builtin(("resource",))),
    **_each("AVERAGE_POOL_2D MAX_POOL_2D", Builtin(FLOAT, "Pool2D")),
    **_each("REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM", Builtin(WIDE, "Reducer")),
    **_each("REDUCE_ALL REDUCE_ANY", Builtin(BOOL, "Reducer")),
    "tfl.ADD": Builtin(WIDE, "Add"),
    "tfl.ARG_MAX": Builtin((*NUMBERS, "bool"), "ArgMax"),
    "tfl.ARG_MIN": Builtin((*NUMBERS, "bool"), "ArgMin"),
    "tfl.BATCH_MATMUL": Builtin(FLOAT, "BatchMatMul"),
    "tfl.BATCH_TO_SPACE_ND": Builtin(WIDE),
    "tfl.BITCAST": Builtin(CASTABLE),
    "tfl.BUCKETIZE": Builtin((*WIDE, "float64"), "Bucketize"),
    "tfl.CALL_ONCE": Builtin((), "CallOnce"),
    "tfl.CAST": Builtin(CASTABLE),
    "tfl.CONCATENATION": Builtin(PLAIN, "Concatenation"),
    "tfl.CONV_2D": Builtin(FLOAT, "Conv2D"),
    "tfl.CONV_3D": Builtin(FLOAT, "Conv3D"),
    "tfl.CONV_3D_TRANSPOSE": Builtin(FLOAT, "Conv3D", operand=2),
    "tfl.CUMSUM": Builtin(WIDE, "Cumsum"),
    "tfl.DEPTH_TO_SPACE": Builtin(WIDE, "DepthToSpace"),
    "tfl.DEPTHWISE_CONV_2D": Builtin(FLOAT, "DepthwiseConv2D"),
    "tfl.DEQUANTIZE": Builtin(("int8", "float16")),
    "tfl.DIV": Builtin(NUMBERS, "Div"),
    "tfl.DYNAMIC_UPDATE_SLICE": Builtin((*WIDE, "bool")),
    "tfl.EMBEDDING_LOOKUP": Builtin(("int32",)),
    "tfl.FAKE_QUANT": Builtin(FLOAT, "FakeQuant"),
    "tfl.FILL": Builtin((*WIDE, "bool", "string"), operand=1),
    "tfl.FULLY_CONNECTED": Builtin(FLOAT, "FullyConnected"),
    "tfl.GATHER": Builtin(TEXT, "Gather"),
    "tfl.GELU": Builtin(FLOAT, "Gelu"),
    "tfl.HASHTABLE": Builtin((), "Hashtable"),
    "tfl.IF": Builtin(BOOL, "If"),
    "tfl.LEAKY_RELU": Builtin(FLOAT, "LeakyRelu"),
    "tfl.LOCAL_RESPONSE_NORMALIZATION": Builtin(FLOAT, "LocalResponseNormalization"),
    "tfl.MEAN": Builtin(WIDE, "Reducer"),
    "tfl.MIRROR_PAD": Builtin(WIDE, "MirrorPad"),
    "tfl.MUL": Builtin(WIDE, "Mul"),
    "tfl.ONE_HOT": Builtin((*WIDE, "bool"), "OneHot", operand=2),
    "tfl.PACK": Builtin(BYTES, "Pack"),
    "tfl.QUANTIZE": Builtin(("float32", "int8")),
    "tfl.RESIZE_BILINEAR": Builtin(FLOAT, "ResizeBilinear"),
    "tfl.RESIZE_NEAREST_NEIGHBOR": Builtin(FLOAT, "ResizeNearestNeighbor"),
    "tfl.REVERSE_SEQUENCE": Builtin(WIDE, "ReverseSequence"),
    "tfl.RFFT2D": Builtin(FLOAT),
    "tfl.SCATTER_ND": Builtin((*WIDE, "bool"), operand=1),
    "tfl.SELECT_V2": Builtin(PLAIN, operand=1),
    "tfl.SHAPE": Builtin(STORABLE, "Shape"),
    "tfl.SOFTMAX": Builtin(FLOAT, "Softmax"),
    "tfl.SPACE_TO_BATCH_ND": Builtin(WIDE),
    "tfl.SPACE_TO_DEPTH": Builtin(WIDE, "SpaceToDepth"),
    "tfl.SPARSE_TO_DENSE": Builtin(WIDE, "SparseToDense", operand=2),
    "tfl.SPLIT": Builtin(NUMBERS, "Split", operand=1),
    "tfl.SPLIT_V": Builtin(WIDE, "SplitV"),
    "tfl.SQUEEZE": Builtin(STORABLE, "Squeeze"),
    "tfl.STRIDED_SLICE": Builtin(TEXT, "StridedSlice"),
    "tfl.SUB": Builtin(WIDE, "Sub"),
    "tfl.TRANSPOSE_CONV": Builtin(FLOAT, "TransposeConv", operand=2),
    "tfl.UNIQUE": Builtin(WIDE, "Unique"),
    "tfl.UNPACK": Builtin((*NUMBERS, "bool"), "Unpack"),
    "tfl.WHERE": Builtin((*WIDE, "bool")),
    "tfl.WHILE": Builtin(STORABLE, "While"),
}


@dataclass(frozen=True)
class Layout:
    """Where a layer has its input and its bias. Its weights are operand 1, with outputs along `channel_axis`."""

    x: int = 0
    bias: int = 2
    channel_axis: int = 0


LAYERS = {
    "tfl.CONV_2D": Layout(),
    "tfl.DEPTHWISE_CONV_2D": Layout(channel_axis=3),
    "tfl.FULLY_CONNECTED": Layout(),
    "tfl.TRANSPOSE_CONV": Layout(x=2, bias=3),
}

# The other ops that may run on int8 activations: those that keep their operand's scale, and those with their own.
MOVING = (
    *(
        "tfl.RESHAPE",
        "tfl.SQUEEZE",
        "tfl.EXPAND_DIMS",
        "tfl.TRANSPOSE",
        "tfl.SLICE",
        "tfl.STRIDED_SLICE",
        "tfl.PAD",
        "tfl.MIRROR_PAD",
    ),
    *(
        "tfl.DEPTH_TO_SPACE",
        "tfl.MAX_POOL_2D",
        "tfl.AVERAGE_POOL_2D",
        "tfl.RESIZE_BILINEAR",
        "tfl.RESIZE_NEAREST_NEIGHBOR",
    ),
)
RESCALING = (
    "tfl.ADD",
    "tfl.SUB",
    "tfl.MUL",
    "tfl.MEAN",
    "tfl.CONCATENATION",
    "tfl.RELU",
    "tfl.RELU6",
    "tfl.LEAKY_RELU",
    "tfl.HARD_SWISH",
    "tfl.LOGISTIC",
    "tfl.TANH",
)


def lacks_bias(node: Node) -> bool:
    return node.op == "tfl.FULLY_CONNECTED" and len(node.inputs) == 2


def type_code(dtype: str) -> int:
    return int(getattr(schema.TensorType, dtype.upper()))
