"""Op versions. A runtime refuses a version it does not know, so each op claims the lowest that does its job."""

from collections import defaultdict
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from coldchain.core.errors import UnsupportedError
from coldchain.graph import constants
from coldchain.graph.ir import Model, Node
from coldchain.targets.tflite import reading, tensors
from coldchain.targets.tflite.builtins import LAYERS, PREFIX, spelt
from coldchain.targets.tflite.options import INT4_SINCE, NEWEST, SIGNATURES_SINCE

METADATA = "min_runtime_version"

# The version that brought each feature. A type's name stands for an operand or result of that type.
_VERSIONS: dict[str, dict[str, int]] = {
    "AVERAGE_POOL_2D CONCATENATION DEPTH_TO_SPACE EXP GELU LOG_SOFTMAX LOGISTIC MAX_POOL_2D MIRROR_PAD": {"int8": 2},
    "BATCH_MATMUL BATCH_TO_SPACE_ND PACK REDUCE_MAX REDUCE_MIN RELU6 SOFTMAX SPACE_TO_BATCH_ND": {"int8": 2},
    "GREATER GREATER_EQUAL LESS LESS_EQUAL SPACE_TO_DEPTH SPLIT_V SUM TANH": {"int8": 2},
    "MEAN RELU RSQRT": {"int8": 2, "int16": 3},
    "EQUAL NOT_EQUAL": {"int8": 2, "string": 3},
    "MAXIMUM MINIMUM": {"int8": 2, "rank 5": 3, "int16": 4},
    "PAD PADV2": {"int8": 2, "rank 5": 4},
    "ARG_MAX ARG_MIN": {"int8": 2, "bool": 3},
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {"int8": 2, "halfPixelCenters": 3, "alignCorners": 3},
    "ABS": {"int8": 2, "int32": 5},
    "ADD": {"int8": 2, "int16": 3, "int64": 4},
    "BROADCAST_TO": {"always": 2, "int8": 3},
    "CAST": {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "bfloat16": 7},
    "CONV_2D": {"static": 3, "hybrid": 5, "grouped": 6},
    "DEPTHWISE_CONV_2D": {"dilated": 2, "static": 3, "hybrid": 6},
    # Every runtime with signatures has scales by channel here. So has the GPU delegate, but it refuses their version.
    "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3, "int4": 6},
    "DIV": {"rank 5": 2},
    # Runtimes that ignore blocks or the scales of rows answer with zeros, so these claim a version that they refuse.
    "EMBEDDING_LOOKUP": {"int8": 4, "int4": 4, "blocks": 5},
    "FULLY_CONNECTED": {"static": 4, "keepNumDims": 5, "hybrid": 9, "hybrid per channel": 12, "blocks": 14},
    "FILL": {"bool": 2, "string": 2, "int8": 3},
    "FLOOR_DIV": {"float32": 2},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4, "batchDims": 5},
    "GATHER_ND": {"string": 2, "bool": 5},
    "MUL": {"int8": 3, "int16": 4, "int64": 5},
    "QUANTIZE": {"int16": 2},
    "RANGE": {"int64": 2},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "SIGN": {"int32": 2},
    "SLICE": {"int8": 2, "string": 3, "rank 5": 5},
    "SPLIT": {"int8": 2, "splits int32": 3},
    "SQUEEZE": {"string": 2},
    "STRIDED_SLICE": {"int8": 2, "bool": 3, "rank 5": 4, "string": 5, "ellipsisMask": 6, "newAxisMask": 6},
    "SUB": {"int8": 2, "rank 5": 3, "int64": 4, "int16": 5},
    "TILE": {"string": 2, "int8": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "rank 5": 4, "rank 6": 6},
    "TRANSPOSE_CONV": {"always": 3, "fusedActivationFunction": 4},
    "UNPACK": {"int8": 2, "uint8": 2, "bool": 3},
}
VERSIONS = {op: features for names, features in _VERSIONS.items() for op in spelt(names)}

# The minor release of TensorFlow Lite 2 that brought each op version, where that came after signatures.
_RELEASES = {
    8: "BUCKETIZE:1 CAST:3 TILE:3",
    9: "ARG_MAX:3 ARG_MIN:3 CAST:4 CONV_2D:6 DYNAMIC_UPDATE_SLICE:1 GELU:1 GELU:2",
    10: "ATAN2:1 UNSORTED_SEGMENT_MAX:1 UNSORTED_SEGMENT_PROD:1 UNSORTED_SEGMENT_SUM:1",
    11: "SIGN:1 UNSORTED_SEGMENT_MIN:1",
    12: "ABS:5 SIGN:2 TRANSPOSE:6",
    13: "BITCAST:1 BITWISE_XOR:1 CAST:5 EXP:2 RIGHT_SHIFT:1 TRANSPOSE_CONV:4",
    14: "RANGE:2",
    16: "GATHER_ND:5",
    17: "CAST:7 FULLY_CONNECTED:12 RSQRT:3",
    18: "DEQUANTIZE:6 EMBEDDING_LOOKUP:4",
    INT4_SINCE: "EMBEDDING_LOOKUP:5 FULLY_CONNECTED:14",
}
RELEASES = {
    (op, int(version)): minor
    for minor, brought in _RELEASES.items()
    for op, _, version in (each.partition(":") for each in spelt(brought))
}
# What a kernel learnt without a new version. An older one may load the model all the same, and answer wrongly.
UNVERSIONED = {
    ("tfl.FULLY_CONNECTED", "static per channel"): 10,
    ("tfl.FULLY_CONNECTED", "int4"): 18,
}
RANK_6_SINCE = RELEASES["tfl.TRANSPOSE", 6]
INT16_SINCE = RELEASES["tfl.RSQRT", 3]
EXTERNAL_BUFFERS_SINCE = 14
PLACES_SHOWN = 3


def op_version(node: Node) -> int:
    features = _features(node) if node.op in VERSIONS else set()
    return max((version for feature, version in VERSIONS.get(node.op, {}).items() if feature in features), default=1)


def release(node: Node, version: int | None = None) -> int:
    """The oldest minor release that runs it. `version` is its `op_version`, where that is at hand."""
    learnt = (minor for (op, feature), minor in UNVERSIONED.items() if op == node.op and feature in _features(node))
    return max([RELEASES.get((node.op, version or op_version(node)), SIGNATURES_SINCE), *learnt])


def refuse_newer(model: Model, oldest: int) -> None:
    places: dict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    for graph in (graph for graph in model.graphs() if oldest != NEWEST):
        for node in (node for node in constants.split(graph)[0] if release(node) > oldest):
            places[node.op.removeprefix(PREFIX), release(node)][node.name] = None
    if places:
        lines = [
            f"  {op}, which came in 2.{minor} (at {', '.join(list(names)[:PLACES_SHOWN])})"
            for (op, minor), names in sorted(places.items())
        ]
        advice = f'Set `oldest_runtime: "2.{max(minor for _, minor in places)}"`, or move that work out of the model.'
        raise UnsupportedError("\n".join([f"TensorFlow Lite 2.{oldest} has no kernel for:", *lines, advice]))


def stated(path: Path) -> int:
    """The minor release in a file of ours."""
    model = schema.Model.GetRootAs(reading.mapped(path))
    entries = map(model.Metadata, range(model.MetadataLength()))
    entry = next(each for each in entries if reading.text(each.Name()) == METADATA)
    return int(bytes(model.Buffers(entry.Buffer()).DataAsNumpy()).split(b".")[1])


def _features(node: Node) -> set[str]:
    values = [*node.inputs, *node.outputs]
    rank = max((len(value.inferred_shape or ()) for value in values), default=0)
    features = {"always", *(value.dtype for value in values), *(f"rank {n}" for n in range(rank + 1))}
    features |= {name for name, value in node.attrs.items() if isinstance(value, int) and value}
    features |= {f"splits {value.dtype}" for value in node.outputs[:1]}
    grids = [grid for grid in map(tensors.grid_of, node.inputs) if grid]
    per_channel = any(len(grid.scales) > 1 for grid in grids)
    holds = {"blocks": any(grid.block for grid in grids)}
    if node.op in LAYERS:
        x, weights = node.inputs[:2]
        static, hybrid = node.output.dtype == "int8", weights.dtype != node.output.dtype
        holds |= {
            "static": static,
            "static per channel": static and per_channel,
            "hybrid": hybrid,
            "hybrid per channel": hybrid and per_channel,
            "dilated": max(node.attrs.get(f"dilation{axis}Factor", 1) for axis in "HW") > 1,
            "grouped": node.op == "tfl.CONV_2D" and x.shape[-1] != weights.shape[-1],
        }
    return features | {feature for feature, held in holds.items() if held}
