"""The ops that stock TF.js runs correctly on wasm, cpu and WebGL alike, once `legalizing` has shaped their operands."""

from typing import Any

from coldchain.graph import constants
from coldchain.graph.ir import Node
from coldchain.targets.tfjs import dtypes

_WINDOW = "strides padding data_format"
_CONVOLUTION = f"{_WINDOW} dilations explicit_paddings"
_FUSED = "fused_ops num_args"

# Ops, and the attributes that TF.js reads from them.
_GROUPS = {
    "Placeholder Const Identity Shape Size Rank Reshape ExpandDims BroadcastTo BroadcastArgs Transpose Tile": "",
    "AddV2 Sub Mul RealDiv FloorDiv FloorMod Maximum Minimum Pow SquaredDifference Atan2": "",
    "Abs Neg Sign Ceil Floor Round Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Erf IsNan IsInf IsFinite": "",
    "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh": "",
    "Relu Relu6 Elu Selu Sigmoid Softplus Softmax LogSoftmax": "",
    "Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot SelectV2 Where": "",
    "Slice SplitV Pad PadV2 GatherV2 GatherNd ScatterNd TensorScatterUpdate": "",
    "SparseToDense SpaceToBatchND BatchToSpaceND": "",
    "ArgMax ArgMin Unique LowerBound UpperBound ZerosLike OnesLike MatMul BatchMatMulV2": "",
    "NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV5": "",
    "SparseFillEmptyRows SparseReshape SparseSegmentMean SparseSegmentSum": "",
    "LookupTableImportV2 LookupTableFindV2 LookupTableSizeV2 TensorListLength": "",
    "Sum Mean Prod Max Min All Any": "keep_dims",
    "Cumsum Cumprod": "exclusive reverse",
    "Pack Unpack": "axis",
    "Cast": "DstT",
    "Fill": "T",
    "Range": "Tidx",
    "ConcatV2": "N",
    "Squeeze": "squeeze_dims",
    "Split": "num_split",
    "StridedSlice": "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask",
    "MirrorPad": "mode",
    "TopKV2": "sorted",
    "LeakyRelu": "alpha",
    "LRN": "depth_radius bias alpha beta",
    "DepthToSpace": "block_size data_format",
    "Conv2D DepthwiseConv2dNative": _CONVOLUTION,
    "_FusedConv2D FusedDepthwiseConv2dNative": f"{_CONVOLUTION} {_FUSED}",
    "_FusedMatMul": _FUSED,
    "Conv3D": f"{_WINDOW} dilations",
    "MaxPool AvgPool AvgPool3D": f"{_WINDOW} ksize",
    "Dilation2D": "strides rates padding",
    "ResizeBilinear ResizeNearestNeighbor": "align_corners half_pixel_centers",
    "CropAndResize": "method extrapolation_value",
    "NonMaxSuppressionV4": "pad_to_max_output_size",
    "StatelessWhile": "cond body",
    "StatelessIf": "then_branch else_branch",
    "TensorListReserve TensorListFromTensor TensorListGetItem TensorListSetItem TensorListStack": "element_dtype",
    "HashTableV2": "key_dtype value_dtype",
    "StringSplit": "skip_empty",
    "StringNGrams": "separator ngram_widths left_pad right_pad pad_width preserve_short_sequences",
    "StringToHashBucketFast": "num_buckets",
}
ATTRIBUTES = {op: attributes.split() for group, attributes in _GROUPS.items() for op in group.split()}

# The wasm backend keeps strings outside its memory, where most of its kernels do not look.
ON_STRINGS = {
    *("Placeholder", "Const", "Identity", "Shape", "Size", "Rank", "Reshape", "ExpandDims", "Squeeze", "Slice"),
    *("StridedSlice", "ConcatV2", "Pack", "StringSplit", "StringToHashBucketFast", "StatelessWhile", "StatelessIf"),
    *("LookupTableImportV2", "LookupTableFindV2", "StringNGrams"),
}
_JOINING = ("separator", "left_pad", "right_pad")
_FLOAT_ONLY = {"Pow", "MaxPool", "AvgPool", "AvgPool3D", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul"}


def attributes(node: Node) -> dict[str, Any]:
    """What TF.js reads, with the defaults that it lacks."""
    implied = dict.fromkeys(("T", "Tidx", "DstT"), node.output.dtype)
    if node.op.startswith("TensorList"):
        elements = {"TensorListFromTensor": node.inputs[0], "TensorListSetItem": node.inputs[-1]}
        implied["element_dtype"] = node.attrs.get("element_dtype") or elements.get(node.op, node.output).dtype
    implied_sizes = {"N": len(node.inputs) - 1, "num_args": len(node.inputs) - 2, "num_split": len(node.outputs)}
    defaults = {"dilations": [1] * len(node.attrs.get("strides", ())), "sorted": True}
    known = defaults | node.attrs | implied | implied_sizes
    return {name: known[name] for name in ATTRIBUTES[node.op] if name in known}


def survives_as_attribute(text: str) -> bool:
    """TF.js reads an attribute as Latin-1, and in lower case."""
    return text.isascii() and text == text.lower()


def objection(node: Node) -> str | None:
    """The op's name and what about it TF.js cannot run, if anything."""
    types = {value.dtype for value in (*node.inputs, *node.outputs)}
    if node.op not in ATTRIBUTES:
        return node.op
    if foreign := types - {*dtypes.PROTO_NAMES, *dtypes.HANDLES}:
        return f"{node.op} on {min(foreign)}"
    if "string" in types and node.op not in ON_STRINGS:
        return f"{node.op} on strings"
    if node.op == "StringNGrams" and not all(survives_as_attribute(node.attrs[key]) for key in _JOINING):
        return "StringNGrams that adds capitals or other than ASCII"
    if node.op in _FLOAT_ONLY and node.output.dtype != "float32":
        return f"{node.op} on {node.output.dtype}"
    if node.attrs.get("data_format", "NHWC") not in ("NHWC", "NDHWC"):
        return f"{node.op} with layout {node.attrs['data_format']}"
    if node.attrs.get("batch_dims"):
        return f"{node.op} by batch, on a tensor of unknown rank"
    if node.op == "MaxPool" and node.attrs["padding"] == "EXPLICIT":
        return "MaxPool with explicit padding"
    if node.op == "StridedSlice" and node.output.dtype != "float32" and constants.scalar(node.inputs[3]) != 1:
        return f"StridedSlice of {node.output.dtype} with these strides"
    return None
