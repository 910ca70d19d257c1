"""Op versions. A runtime refuses a version it does not know, so each op claims the lowest that does its job."""

from pathlib import Path

from coldchain.graph.ir import Node
from coldchain.targets.tflite import reading, tensors
from coldchain.targets.tflite.builtins import LAYERS, PREFIX

# The version that brought each feature. A type's name stands for an operand or result of that type.
VERSIONS: dict[str, dict[str, int]] = {
    **{
        op: {"int8": 2}
        for op in (
            "tfl.AVERAGE_POOL_2D",
            "tfl.MAX_POOL_2D",
            "tfl.MEAN",
            "tfl.RELU",
            "tfl.RELU6",
            "tfl.LOGISTIC",
            "tfl.TANH",
            "tfl.CONCATENATION",
        )
    },
    **{op: {"int8": 2} for op in ("tfl.PACK", "tfl.RESIZE_BILINEAR", "tfl.RESIZE_NEAREST_NEIGHBOR", "tfl.MIRROR_PAD")},
    **{op: {"string": 3} for op in ("tfl.EQUAL", "tfl.NOT_EQUAL")},
    **{op: {"int8": 2, "rank 5": 3} for op in ("tfl.MAXIMUM", "tfl.MINIMUM")},
    **{op: {"int8": 2, "rank 5": 4} for op in ("tfl.PAD", "tfl.PADV2")},
    **{op: {"bool": 3} for op in ("tfl.ARG_MAX", "tfl.ARG_MIN")},
    "tfl.ABS": {"int32": 5},
    "tfl.ADD": {"int8": 2, "int64": 4},
    "tfl.BROADCAST_TO": {"always": 2, "int8": 3},
    "tfl.CAST": {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "bfloat16": 7},
    "tfl.CONV_2D": {"static": 3, "hybrid": 5, "grouped": 6},
    "tfl.DEPTHWISE_CONV_2D": {"always": 2, "static": 3, "hybrid": 6},
    "tfl.DEQUANTIZE": {"int8": 2, "float16": 3, "per channel": 5},
    "tfl.DIV": {"rank 5": 2},
    "tfl.EMBEDDING_LOOKUP": {"int4": 4},
    "tfl.FILL": {"bool": 2, "string": 2, "int8": 3},
    "tfl.FLOOR_DIV": {"float32": 2},
    "tfl.FULLY_CONNECTED": {"static": 4, "keepNumDims": 5, "no bias": 6, "hybrid": 12},
    "tfl.GATHER": {"int8": 2, "bool": 3, "int16": 4, "batchDims": 5},
    "tfl.GATHER_ND": {"string": 2, "bool": 5},
    "tfl.MUL": {"int8": 3, "int64": 5},
    "tfl.RANGE": {"int64": 2},
    "tfl.REVERSE_V2": {"bool": 2, "int8": 3},
    "tfl.SIGN": {"int32": 2},
    "tfl.SLICE": {"int8": 2, "string": 3, "rank 5": 5},
    "tfl.SPLIT": {"always": 3},
    "tfl.SQUEEZE": {"string": 2},
    "tfl.STRIDED_SLICE": {"int8": 2, "bool": 3, "rank 5": 4, "string": 5, "ellipsisMask": 6, "newAxisMask": 6},
    "tfl.SUB": {"int8": 2, "rank 5": 3, "int64": 4},
    "tfl.TILE": {"string": 2, "int8": 3},
    "tfl.TRANSPOSE": {"int8": 2, "bool": 3, "rank 5": 4, "rank 6": 6},
    "tfl.TRANSPOSE_CONV": {"always": 3, "fusedActivationFunction": 4},
    "tfl.UNPACK": {"int8": 2, "uint8": 2, "bool": 3},
}
for resize in ("tfl.RESIZE_BILINEAR", "tfl.RESIZE_NEAREST_NEIGHBOR"):
    VERSIONS[resize] |= {"halfPixelCenters": 3, "alignCorners": 3}

# The minor release of TensorFlow Lite 2 that brought each op version, where that came after signatures.
SIGNATURES_SINCE = 7
EXTERNAL_BUFFERS_SINCE = 14
RELEASES = {
    8: [("tfl.CAST", 3), ("tfl.TILE", 3), ("tfl.BUCKETIZE", 1), ("tfl.WHERE", 2)],
    9: [
        ("tfl.CAST", 4),
        ("tfl.CONV_2D", 6),
        ("tfl.GELU", 1),
        ("tfl.DYNAMIC_UPDATE_SLICE", 1),
        ("tfl.ARG_MAX", 3),
        ("tfl.ARG_MIN", 3),
    ],
    10: [
        ("tfl.ATAN2", 1),
        ("tfl.UNSORTED_SEGMENT_SUM", 1),
        ("tfl.UNSORTED_SEGMENT_PROD", 1),
        ("tfl.UNSORTED_SEGMENT_MAX", 1),
    ],
    11: [("tfl.SIGN", 1), ("tfl.UNSORTED_SEGMENT_MIN", 1)],
    12: [("tfl.ABS", 5), ("tfl.CAST", 5), ("tfl.SIGN", 2), ("tfl.TRANSPOSE", 6)],
    13: [("tfl.BITCAST", 1), ("tfl.BITWISE_XOR", 1), ("tfl.RIGHT_SHIFT", 1), ("tfl.TRANSPOSE_CONV", 4)],
    14: [("tfl.RANGE", 2)],
    16: [("tfl.GATHER_ND", 5)],
    17: [("tfl.CAST", 7), ("tfl.FULLY_CONNECTED", 12)],
}


def op_version(node: Node) -> int:
    features = _features(node)
    return max((version for feature, version in VERSIONS.get(node.op, {}).items() if feature in features), default=1)


def oldest_runtime(path: Path) -> str:
    file = reading.read(path)
    used = {(PREFIX + reading.op_name(code), code.version) for code in file.model.operatorCodes or ()}
    minors = [SIGNATURES_SINCE, *(minor for minor, brought in RELEASES.items() if used.intersection(brought))]
    if any(buffer.offset for buffer in file.model.buffers):
        minors.append(EXTERNAL_BUFFERS_SINCE)
    return f"TensorFlow Lite 2.{max(minors)}"


def _features(node: Node) -> set[str]:
    values = [*node.inputs, *node.outputs]
    rank = max((len(value.inferred_shape or ()) for value in values), default=0)
    features = {"always", *(value.dtype for value in values), *(f"rank {n}" for n in range(rank + 1))}
    features |= {name for name, value in node.attrs.items() if isinstance(value, int) and value}
    if any((grid := tensors.grid_of(value)) and len(grid.scales) > 1 for value in node.inputs):
        features.add("per channel")
    if node.op in LAYERS:
        x, weights = node.inputs[:2]
        holds = {
            "static": node.output.dtype == "int8",
            "hybrid": weights.dtype != node.output.dtype,
            "no bias": len(node.inputs) == 2,
            "grouped": node.op == "tfl.CONV_2D" and x.shape[-1] != weights.shape[-1],
        }
        features |= {feature for feature, held in holds.items() if held}
    return features
