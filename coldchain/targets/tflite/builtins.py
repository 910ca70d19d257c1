"""The builtin ops that we write: each one's table of options, and the types that LiteRT's kernel takes."""

from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema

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

ACTIVATION = "fusedActivationFunction"
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID


@dataclass(frozen=True)
class Builtin:
    dtypes: tuple[str, ...]
    options: str = ""  # the schema's table, without "Options"
    operand: int = 0  # the one whose type picks the kernel


def _each(names: str, builtin: Builtin) -> dict[str, Builtin]:
    return dict.fromkeys(names.split(), builtin)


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
    "ADD": Builtin(WIDE, "Add"),
    "ARG_MAX": Builtin((*NUMBERS, "bool"), "ArgMax"),
    "ARG_MIN": Builtin((*NUMBERS, "bool"), "ArgMin"),
    "BATCH_MATMUL": Builtin(FLOAT, "BatchMatMul"),
    "BATCH_TO_SPACE_ND": Builtin(WIDE),
    "BITCAST": Builtin(CASTABLE),
    "BUCKETIZE": Builtin((*WIDE, "float64"), "Bucketize"),
    "CALL_ONCE": Builtin((), "CallOnce"),
    "CAST": Builtin(CASTABLE),
    "CONCATENATION": Builtin(PLAIN, "Concatenation"),
    "CONV_2D": Builtin(FLOAT, "Conv2D"),
    "CONV_3D": Builtin(FLOAT, "Conv3D"),
    "CONV_3D_TRANSPOSE": Builtin(FLOAT, "Conv3D", operand=2),
    "CUMSUM": Builtin(WIDE, "Cumsum"),
    "DEPTH_TO_SPACE": Builtin(WIDE, "DepthToSpace"),
    "DEPTHWISE_CONV_2D": Builtin(FLOAT, "DepthwiseConv2D"),
    "DEQUANTIZE": Builtin(("int8", "float16")),
    "DIV": Builtin(NUMBERS, "Div"),
    "DYNAMIC_UPDATE_SLICE": Builtin((*WIDE, "bool")),
    "FILL": Builtin((*WIDE, "bool", "string"), operand=1),
    "FULLY_CONNECTED": Builtin(FLOAT, "FullyConnected"),
    "GATHER": Builtin(TEXT, "Gather"),
    "GELU": Builtin(FLOAT, "Gelu"),
    "HASHTABLE": Builtin((), "Hashtable"),
    "IF": Builtin(BOOL, "If"),
    "LEAKY_RELU": Builtin(FLOAT, "LeakyRelu"),
    "LOCAL_RESPONSE_NORMALIZATION": Builtin(FLOAT, "LocalResponseNormalization"),
    "MEAN": Builtin(WIDE, "Reducer"),
    "MIRROR_PAD": Builtin(WIDE, "MirrorPad"),
    "MUL": Builtin(WIDE, "Mul"),
    "ONE_HOT": Builtin((*WIDE, "bool"), "OneHot", operand=2),
    "PACK": Builtin(BYTES, "Pack"),
    "QUANTIZE": Builtin(("float32", "int8")),
    "RESIZE_BILINEAR": Builtin(FLOAT, "ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": Builtin(FLOAT, "ResizeNearestNeighbor"),
    "REVERSE_SEQUENCE": Builtin(WIDE, "ReverseSequence"),
    "RFFT2D": Builtin(FLOAT),
    "SCATTER_ND": Builtin((*WIDE, "bool"), operand=1),
    "SELECT_V2": Builtin(PLAIN, operand=1),
    "SHAPE": Builtin(STORABLE, "Shape"),
    "SOFTMAX": Builtin(FLOAT, "Softmax"),
    "SPACE_TO_BATCH_ND": Builtin(WIDE),
    "SPACE_TO_DEPTH": Builtin(WIDE, "SpaceToDepth"),
    "SPARSE_TO_DENSE": Builtin(WIDE, "SparseToDense", operand=2),
    "SPLIT": Builtin(NUMBERS, "Split", operand=1),
    "SPLIT_V": Builtin(WIDE, "SplitV"),
    "SQUEEZE": Builtin(STORABLE, "Squeeze"),
    "STRIDED_SLICE": Builtin(TEXT, "StridedSlice"),
    "SUB": Builtin(WIDE, "Sub"),
    "TRANSPOSE_CONV": Builtin(FLOAT, "TransposeConv", operand=2),
    "UNIQUE": Builtin(WIDE, "Unique"),
    "UNPACK": Builtin((*NUMBERS, "bool"), "Unpack"),
    "WHERE": Builtin((*WIDE, "bool")),
    "WHILE": Builtin(STORABLE, "While"),
}


@dataclass(frozen=True)
class Layout:
    """Where a layer has its input and its bias. Its weights are operand 1, with outputs along `channel_axis`."""

    x: int = 0
    bias: int = 2
    channel_axis: int = 0


LAYERS = {
    "CONV_2D": Layout(),
    "DEPTHWISE_CONV_2D": Layout(channel_axis=3),
    "FULLY_CONNECTED": Layout(),
    "TRANSPOSE_CONV": Layout(x=2, bias=3),
}

# The other ops that may run on int8 activations: those that keep their operand's scale, and those with their own.
MOVING = (
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "PAD", "MIRROR_PAD"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
)
RESCALING = (
    "ADD",
    "SUB",
    "MUL",
    "MEAN",
    "CONCATENATION",
    "RELU",
    "RELU6",
    "LEAKY_RELU",
    "HARD_SWISH",
    "LOGISTIC",
    "TANH",
)


def type_code(dtype: str) -> int:
    return int(getattr(schema.TensorType, dtype.upper()))
