"""The gates that only read a SavedModel's files."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Verdict
from coldchain.quantization.rounding import SENTINEL
from coldchain.targets.saved_model import reading

# The first TensorFlow 2 release with each op. Any op that is not listed is taken to be in 2.0.
SINCE = {
    **dict.fromkeys(("ParseExampleV2", "ParseSequenceExampleV2", "Ndtri", "Erfinv"), 1),
    **dict.fromkeys(("Xlog1py", "Dawsn", "Expint", "FresnelCos", "FresnelSin", "Spence"), 2),
    **dict.fromkeys(("TensorScatterMax", "TensorScatterMin", "DenseBincount", "RaggedBincount", "RaggedCross"), 3),
    **dict.fromkeys(("SparseBincount", "BesselI0", "BesselI1", "ImageProjectiveTransformV2"), 3),
    **dict.fromkeys(("StatelessCase", "ImageProjectiveTransformV3", "StatelessRandomUniformV2"), 4),
    "BatchMatMulV3": 6,
    "XlaCallModule": 14,
}


def examine(folder: Path) -> list[Verdict]:
    try:
        meta_graph = reading.serving_graph(folder)
        missing = _missing(folder, meta_graph)
    except ColdchainError as error:
        return [Verdict(gate="files", passed=False, detail=str(error))]
    if missing:
        return [Verdict(gate="files", passed=False, detail=f"{missing}. Run again with --rerun-from quantize.")]
    whole = Verdict(gate="files", passed=True, detail="The graph parses, and its variables and assets are there.")
    return [whole, _scales(meta_graph)]


def oldest_runtime(folder: Path) -> str:
    meta_graph = reading.serving_graph(folder)
    return f"TensorFlow 2.{max(SINCE.get(node.op, 0) for node in reading.node_defs(meta_graph))}"


def _missing(folder: Path, meta_graph: Any) -> str | None:
    for asset in meta_graph.asset_file_def:
        if not (folder / "assets" / asset.filename).is_file():
            return f"assets/{asset.filename} is missing"
    variables = reading.saved_variables(folder)
    if meta_graph.HasField("saver_def") and not variables:
        return "variables/variables.index is missing"
    needed = sum(math.prod(shape) * dtype.size for dtype, shape in variables.values())
    present = sum(file.stat().st_size for file in folder.glob("variables/variables.data-*"))
    return f"The variables take {needed:,} bytes, but their files have {present:,}" if present < needed else None


def _scales(meta_graph: Any) -> Verdict:
    """A scale is a constant that is named as one. The codes are symmetric, so there are no zero points."""
    scales = {
        node.name: tf.make_ndarray(node.attr["value"].tensor)
        for node in reading.node_defs(meta_graph)
        if node.op == "Const" and "_int8_scale_" in f"_{node.name}"
    }
    for name, scale in scales.items():
        if (bad := scale[~((scale > 0) & (scale < SENTINEL))]).size:
            detail = (
                f"{name} has the scale {np.max(bad):.3g}, so a mask or a padding value was rounded as a weight. "
                "Choose `quantize: float16` or `none`."
            )
            return Verdict(gate="scales", passed=False, detail=detail)
    detail = f"The scales of {len(scales)} weights are sane." if scales else "No weight has a scale."
    return Verdict(gate="scales", passed=True, detail=detail)
