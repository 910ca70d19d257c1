"""Gates that only read the file."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from coldchain.core.errors import GateError
from coldchain.core.records import Verdict
from coldchain.quantization.splicing import ROTATION
from coldchain.targets.tflite import reading, versions, wheels
from coldchain.targets.tflite.builtins import LAYERS, PREFIX
from coldchain.targets.tflite.options import TFLiteTarget

MAX_SCALE = 1e6  # calibrating a mask of -1e9 as data gives 3.9e6
MIN_SCALE = float(np.finfo(np.float32).smallest_normal)
PLACES_SHOWN = 3
REWRITE = "Run again with --rerun-from quantize."


def examine(path: Path, target: TFLiteTarget) -> list[Verdict]:
    try:
        file = reading.read(path)
    except GateError as error:
        return [Verdict(gate="files", passed=False, detail=f"{error} {REWRITE}")]
    for tensor in file.tensors():
        if fault := _data_fault(file, tensor):
            detail = f"Tensor `{reading.text(tensor.name)}` of {path.name} {fault}. {REWRITE}"
            return [Verdict(gate="files", passed=False, detail=detail)]
    whole = Verdict(gate="files", passed=True, detail=f"{path.name} parses, and every weight is whole.")
    asked = [_integers(file, target)] if target.profile.integers else []
    return [whole, _scales(file), *asked, *([_oldest_runtime(path, target)] if target.oldest_runtime else [])]


def _integers(file: reading.File, target: TFLiteTarget) -> Verdict:
    floats: dict[str, dict[str, None]] = defaultdict(dict)
    for op, tensors in file.operations():
        if op not in ("QUANTIZE", "DEQUANTIZE") and "float32" in map(reading.dtype, tensors):
            floats[op][reading.origin(tensors[0])] = None
    if not floats:
        return Verdict(gate="integers", passed=True, detail="Every op computes in integers.")
    listed = "".join(f"\n  {op} from {', '.join(list(places)[:PLACES_SHOWN])}" for op, places in floats.items())
    if not target.profile.micro:
        return Verdict(gate="integers", passed=True, detail=f"These ops stayed float:{listed}")
    detail = (
        f"These ops have no integer kernel, or hold masks or infinities:{listed}\n"
        "Rewrite those steps or move them out of the model, or take `micro` out of `backends`."
    )
    return Verdict(gate="integers", passed=False, detail=detail)


def _oldest_runtime(path: Path, target: TFLiteTarget) -> Verdict:
    needed, oldest = versions.stated(path), target.profile.oldest
    if needed > oldest:
        detail = f"A file over 2 GB needs TensorFlow Lite 2.{needed}. Use fewer bits, or raise oldest_runtime."
        return Verdict(gate="oldest_runtime", passed=False, detail=detail)
    detail = f"Every op is in TensorFlow Lite 2.{needed}."
    if not wheels.old_runtime(oldest):
        why = "that takes Python 3.9 on Linux" if oldest in wheels.OLD_RUNTIMES else "it has no wheel of its own"
        detail += f" The model was not run in 2.{oldest}: {why}."
    return Verdict(gate="oldest_runtime", passed=True, detail=detail)


def _data_fault(file: reading.File, tensor: Any) -> str | None:
    if tensor.buffer >= len(file.model.buffers):
        return "refers to data that is not there"
    stored, needed = file.stored_bytes(tensor), reading.nbytes(tensor)
    return f"has {stored:,} of its {needed:,} bytes" if 0 < stored < needed and tensor.sparsity is None else None


def _scales(file: reading.File) -> Verdict:
    quantized = [tensor for tensor in file.tensors() if tensor.quantization and tensor.quantization.scale is not None]
    faults = [(tensor, fault) for tensor in quantized if (fault := _scale_fault(tensor))]
    for graph in file.model.subgraphs:
        blocked = [
            tensor
            for tensor in graph.tensors or ()
            if hasattr(tensor.quantization and tensor.quantization.details, "blockSize")
        ]
        faults += [(tensor, fault) for tensor in blocked if (fault := _block_fault(file, graph, tensor))]
        quantized += blocked
    if faults:
        tensor, fault = faults[0]
        others = f" So do {len(faults) - 1} more." if len(faults) > 1 else ""
        fix = "Keep masks and padding values out of the calibrated tensors, or use `quantize: dynamic`."
        return Verdict(
            gate="scales", passed=False, detail=f"Tensor `{reading.text(tensor.name)}` {fault}.{others} {fix}"
        )
    forms = ", ".join(f"{count} {form}" for form, count in _layer_forms(file).most_common())
    detail = f"The scales and zero points of {len(quantized)} tensors are sane. Layers: {forms or 'none'}."
    return Verdict(gate="scales", passed=True, detail=detail if quantized else "No tensor has a scale.")


def _scale_fault(tensor: Any) -> str | None:
    scales, axis = tensor.quantization.scale, tensor.quantization.quantizedDimension
    zero_points, shape = reading.integers(tensor.quantization.zeroPoint), reading.integers(tensor.shape)
    if len(wrong := scales[~((scales >= MIN_SCALE) & (scales <= MAX_SCALE))]):
        return f"has a scale of {wrong[0]:.3g}, outside {MIN_SCALE:.0e} to {MAX_SCALE:.0e}"
    if len(zero_points) != len(scales) or (len(scales) > 1 and shape[axis : axis + 1] != (len(scales),)):
        return f"has {len(scales)} scales and {len(zero_points)} zero points for axis {axis} of {list(shape)}"
    low, high = {"int8": (-128, 127), "uint8": (0, 255)}.get(reading.dtype(tensor), (0, 0))
    if outside := [point for point in zero_points if not low <= point <= high]:
        return f"has a zero point of {outside[0]}, outside {low} to {high}"
    return None


def _block_fault(file: reading.File, graph: Any, tensor: Any) -> str | None:
    blocks = tensor.quantization.details
    held = graph.tensors[blocks.scales]
    if math.prod(reading.shape(held)) * blocks.blockSize != math.prod(reading.shape(tensor)):
        return (
            f"has {list(reading.shape(held))} scales for blocks of {blocks.blockSize} in {list(reading.shape(tensor))}"
        )
    data = file.model.buffers[held.buffer].data  # None in a file over 2 GB
    scales = np.ones(1) if data is None else data.view(np.float16)
    wrong = scales[~((scales > 0) & np.isfinite(scales))]
    return f"has a block with a scale of {wrong[0]:.3g}" if len(wrong) else None


def _layer_forms(file: reading.File) -> Counter[str]:
    """How the convolutions and dense layers compute, which in one mode may differ from layer to layer."""
    forms: Counter[str] = Counter()
    for subgraph in file.model.subgraphs:
        for operator in subgraph.operators or ():
            if PREFIX + file.op(operator) in LAYERS and not _is_rotation(subgraph.tensors[operator.inputs[1]]):
                result, weights = (
                    reading.dtype(subgraph.tensors[at]) for at in (operator.outputs[0], operator.inputs[1])
                )
                kind = "with calibrated ranges" if result == "int8" else "with dynamic ranges"
                forms[f"in {weights} {kind}" if weights in ("int8", "int4") else "computed in float"] += 1
    return forms


def _is_rotation(weights: Any) -> bool:
    return reading.text(weights.name).startswith(ROTATION)
