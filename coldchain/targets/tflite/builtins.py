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


def letters(name: str) -> str:
    """What TensorFlow's, LiteRT's and the schema's spellings have in common: LeakyRelu and tfl.LEAKY_RELU."""
    return name.removeprefix(PREFIX).replace("_", "").upper()


def _with_own_options(names: str, dtypes: tuple[str, ...]) -> dict[str, Builtin]:
    """Ops whose table of options is named after them."""
    return {op: Builtin(dtypes, _TABLES[letters(op)]) for op in spelt(names)}


_TABLES = {letters(table): table for table in (name.removesuffix("Options") for name in vars(schema.BuiltinOptions))}
BUILTINS = {
    **_each("CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOG_SOFTMAX LOGISTIC RELU RELU6 ROUND", Builtin(FLOAT)),
    **_each("RSQRT SIN SQRT SQUARE TANH ATAN2 NON_MAX_SUPPRESSION_V4 RFFT2D", Builtin(FLOAT)),
    **_each("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", Builtin(BOOL)),
    **_each("ABS FLOOR_DIV POW SIGN SQUARED_DIFFERENCE", Builtin(NUMBERS)),
    **_each("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM", Builtin(NUMBERS)),
    **_each("FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM NEG RANGE", Builtin(WIDE)),
    **_each("BATCH_TO_SPACE_ND BROADCAST_ARGS PAD PADV2 SPACE_TO_BATCH_ND TOPK_V2", Builtin(WIDE)),
    **_each("DYNAMIC_UPDATE_SLICE WHERE", Builtin((*WIDE, "bool"))),
    **_each("EQUAL NOT_EQUAL", Builtin((*WIDE, "bool", "string"))),
    **_each("BROADCAST_TO REVERSE_V2 TRANSPOSE", Builtin(PLAIN)),
    **_each("GATHER_ND SLICE TILE", Builtin(TEXT)),
    **_each("BITCAST CAST", Builtin(CASTABLE)),
    **_each("EXPAND_DIMS RESHAPE", Builtin(STORABLE)),
    **_each("BITWISE_XOR RIGHT_SHIFT", Builtin(BITS)),
    **_each("COMPLEX_ABS IMAG REAL", Builtin(("complex64",))),
    **_each("HASHTABLE_FIND HASHTABLE_IMPORT", Builtin(("resource",))),
    **_each("AVERAGE_POOL_2D MAX_POOL_2D", Builtin(FLOAT, "Pool2D")),
    **_each("MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM", Builtin(WIDE, "Reducer")),
    **_each("REDUCE_ALL REDUCE_ANY", Builtin(BOOL, "Reducer")),
    **_with_own_options("BATCH_MATMUL CONV_2D CONV_3D DEPTHWISE_CONV_2D FAKE_QUANT FULLY_CONNECTED GELU", FLOAT),
    **_with_own_options("LEAKY_RELU LOCAL_RESPONSE_NORMALIZATION RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", FLOAT),
    **_with_own_options("ARG_MAX ARG_MIN UNPACK", (*NUMBERS, "bool")),
    **_with_own_options("ADD CUMSUM DEPTH_TO_SPACE MIRROR_PAD MUL REVERSE_SEQUENCE SPACE_TO_DEPTH", WIDE),
    **_with_own_options("SPLIT_V SUB UNIQUE", WIDE),
    **_with_own_options("GATHER STRIDED_SLICE", TEXT),
    **_with_own_options("SHAPE SQUEEZE WHILE", STORABLE),
    **_with_own_options("CALL_ONCE HASHTABLE", ()),
    "tfl.BUCKETIZE": Builtin((*WIDE, "float64"), "Bucketize"),
    "tfl.CONCATENATION": Builtin(PLAIN, "Concatenation"),
    "tfl.CONV_3D_TRANSPOSE": Builtin(FLOAT, "Conv3D", operand=2),
    "tfl.DEQUANTIZE": Builtin(("int8", "float16")),
    "tfl.DIV": Builtin(NUMBERS, "Div"),
    "tfl.EMBEDDING_LOOKUP": Builtin(("int32",)),
    "tfl.FILL": Builtin((*WIDE, "bool", "string"), operand=1),
    "tfl.IF": Builtin(BOOL, "If"),
    "tfl.ONE_HOT": Builtin((*WIDE, "bool"), "OneHot", operand=2),
    "tfl.PACK": Builtin(BYTES, "Pack"),
    "tfl.QUANTIZE": Builtin(("float32", "int8")),
    "tfl.SCATTER_ND": Builtin((*WIDE, "bool"), operand=1),
    "tfl.SELECT_V2": Builtin(PLAIN, operand=1),
    "tfl.SOFTMAX": Builtin(FLOAT, "Softmax"),
    "tfl.SPARSE_TO_DENSE": Builtin(WIDE, "SparseToDense", operand=2),
    "tfl.SPLIT": Builtin(NUMBERS, "Split", operand=1),
    "tfl.TRANSPOSE_CONV": Builtin(FLOAT, "TransposeConv", operand=2),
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
    *spelt("RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE PAD MIRROR_PAD DEPTH_TO_SPACE"),
    *spelt("MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"),
)
RESCALING = spelt("ADD SUB MUL MEAN CONCATENATION RELU RELU6 LEAKY_RELU HARD_SWISH LOGISTIC TANH")


def lacks_bias(node: Node) -> bool:
    return node.op == "tfl.FULLY_CONNECTED" and len(node.inputs) == 2


def type_code(dtype: str) -> int:
    return int(getattr(schema.TensorType, dtype.upper()))
