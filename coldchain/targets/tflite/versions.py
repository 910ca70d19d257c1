"""Op versions. A runtime refuses a version it does not know, so each op claims the lowest that does its job."""

from pathlib import Path

from coldchain.graph.ir import Node
from coldchain.targets.tflite import reading, tensors
from coldchain.targets.tflite.builtins import LAYERS

# The version that brought each feature. A type's name stands for an operand or result of that type.
VERSIONS: dict[str, dict[str, int]] = {
    **{
        op: {"int8": 2}
        for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "RELU", "RELU6", "LOGISTIC", "TANH", "CONCATENATION")
    },
    **{op: {"int8": 2} for op in ("PACK", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "MIRROR_PAD")},
    **{op: {"string": 3} for op in ("EQUAL", "NOT_EQUAL")},
    **{op: {"int8": 2, "rank 5": 3} for op in ("MAXIMUM", "MINIMUM")},
    **{op: {"int8": 2, "rank 5": 4} for op in ("PAD", "PADV2")},
    **{op: {"bool": 3} for op in ("ARG_MAX", "ARG_MIN")},
    "ABS": {"int32": 5},
    "ADD": {"int8": 2, "int64": 4},
    "BROADCAST_TO": {"always": 2, "int8": 3},
    "CAST": {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "bfloat16": 7},
    "CONV_2D": {"static": 3, "hybrid": 5, "grouped": 6},
    "DEPTHWISE_CONV_2D": {"always": 2, "static": 3, "hybrid": 6},
    "DEQUANTIZE": {"int8": 2, "float16": 3, "per channel": 5},
    "DIV": {"rank 5": 2},
    "FILL": {"bool": 2, "string": 2, "int8": 3},
    "FLOOR_DIV": {"float32": 2},
    "FULLY_CONNECTED": {"static": 4, "keepNumDims": 5, "no bias": 6, "hybrid": 12},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4, "batchDims": 5},
    "GATHER_ND": {"string": 2, "bool": 5},
    "MUL": {"int8": 3, "int64": 5},
    "RANGE": {"int64": 2},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "SIGN": {"int32": 2},
    "SLICE": {"int8": 2, "string": 3, "rank 5": 5},
    "SPLIT": {"always": 3},
    "SQUEEZE": {"string": 2},
    "STRIDED_SLICE": {"int8": 2, "bool": 3, "rank 5": 4, "string": 5, "ellipsisMask": 6, "newAxisMask": 6},
    "SUB": {"int8": 2, "rank 5": 3, "int64": 4},
    "TILE": {"string": 2, "int8": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "rank 5": 4, "rank 6": 6},
    "TRANSPOSE_CONV": {"always": 3, "fusedActivationFunction": 4},
    "UNPACK": {"int8": 2, "uint8": 2, "bool": 3},
}
for resize in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
    VERSIONS[resize] |= {"halfPixelCenters": 3, "alignCorners": 3}

# The minor release of TensorFlow Lite 2 that brought each op version, where that came after signatures.
SIGNATURES_SINCE = 7
EXTERNAL_BUFFERS_SINCE = 14
RELEASES = {
    8: [("CAST", 3), ("TILE", 3), ("BUCKETIZE", 1), ("WHERE", 2)],
    9: [("CAST", 4), ("CONV_2D", 6), ("GELU", 1), ("DYNAMIC_UPDATE_SLICE", 1), ("ARG_MAX", 3), ("ARG_MIN", 3)],
    10: [("ATAN2", 1), ("UNSORTED_SEGMENT_SUM", 1), ("UNSORTED_SEGMENT_PROD", 1), ("UNSORTED_SEGMENT_MAX", 1)],
    11: [("SIGN", 1), ("UNSORTED_SEGMENT_MIN", 1)],
    12: [("ABS", 5), ("CAST", 5), ("SIGN", 2), ("TRANSPOSE", 6)],
    13: [("BITCAST", 1), ("BITWISE_XOR", 1), ("RIGHT_SHIFT", 1), ("TRANSPOSE_CONV", 4)],
    14: [("RANGE", 2)],
    16: [("GATHER_ND", 5)],
    17: [("CAST", 7), ("FULLY_CONNECTED", 12)],
}


def op_version(node: Node) -> int:
    features = _features(node)
    return max((version for feature, version in VERSIONS.get(node.op, {}).items() if feature in features), default=1)


def oldest_runtime(path: Path) -> str:
    file = reading.read(path)
    used = {(reading.op_name(code), code.version) for code in file.model.operatorCodes or ()}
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
            "grouped": node.op == "CONV_2D" and x.shape[-1] != weights.shape[-1],
        }
        features |= {feature for feature, held in holds.items() if held}
    return features
