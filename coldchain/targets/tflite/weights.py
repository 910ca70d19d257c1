"""Weights in fewer bits. Each is read once for its ranges, and again, a block at a time, as it is written."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Model, Node, Value
from coldchain.quantization import rounding
from coldchain.store.arrays import Array
from coldchain.targets.tflite import tensors
from coldchain.targets.tflite.builtins import BUILTINS, LAYERS
from coldchain.targets.tflite.tensors import Grid

LOOKUPS = ("GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE")
# A weight that is only added or multiplied in is no larger than an activation, and its errors do not average out.
HALF_ONLY = ("ADD", "SUB", "MUL", "CONCATENATION", "BROADCAST_TO", "TILE", "RESHAPE", "TRANSPOSE")
FLOAT16_ERROR = 2.1e-4  # the root mean square of rounding to 11 bits
LEAST_PEAK = 2.0**-24  # of the tensor's greatest, so that an all-zero channel has a sane scale too


@dataclass(frozen=True, eq=False)
class Survey:
    peaks: Array  # each channel's greatest magnitude, broadcasting against the weight
    error: float  # relative, of rounding to int8
    fits_int8: bool
    fits_float16: bool


def channel_axes(consumer: Node, position: int) -> tuple[int, ...] | None:
    """The axes along which a weight gets its scales: none for float16 only, and None if it must stay exact."""
    last = consumer.inputs[position].rank - 1
    if consumer.op in LAYERS and position == 1:
        return (LAYERS[consumer.op].channel_axis,)
    if consumer.op == "BATCH_MATMUL":
        return (last if consumer.attrs["adjY" if position else "adjX"] != bool(position) else last - 1,)
    if is_row_lookup(consumer):
        axis = consumer.attrs["axis"] % (last + 1)
        return (axis, last) if last > max(axis, 1) else (axis,)
    if consumer.op in LOOKUPS or consumer.op.startswith("CONV_3D"):
        return (last,)
    return () if consumer.op in (*HALF_ONLY, *LAYERS) else None


def is_row_lookup(node: Node) -> bool:
    return node.op == "GATHER" and not node.attrs["batchDims"]


class Weights:
    """A model's large constants, and what is known of them. It outlives one `write`: a search makes many."""

    def __init__(self, model: Model) -> None:
        self.names = {value: weight.name for value, weight in rounding.weights(model, channel_axes).items()}
        self.survey = cache(survey)
        uses = Counter(self.names.get(x) for node in model.all_nodes() if node.op in BUILTINS for x in node.inputs)
        self.shared = {value for value, name in self.names.items() if uses[name] > 1}


@lru_cache(maxsize=1)
def weights_of(model: Model) -> Weights:
    return Weights(model)


def as_float16(weight: Value) -> Value:
    return tensors.stored(weight, "float16", lambda block, rows: block)


def as_int8(weight: Value, scales: Array, grid: Grid | None = None) -> Value:
    """`scales` broadcast against the weight. Unless `grid` says otherwise, the file has them along their one axis."""

    def encode(block: Array, rows: slice) -> Array:
        steps = block / (scales[rows] if len(scales) > 1 else scales)
        return np.rint(steps, out=steps).astype(np.int8)

    grid = grid or Grid(scales.ravel(), axis=int(np.argmax(scales.shape)))
    return tensors.stored(weight, "int8", encode, (scales.shape, scales.tobytes()), grid)


def survey(weight: Value, axes: tuple[int, ...]) -> Survey:
    array = constants.evaluate(weight)
    others = tuple(axis for axis in range(array.ndim) if axis not in axes)
    peaks = np.maximum(array.max(others, keepdims=True), -array.min(others, keepdims=True))
    if rounding.has_sentinels(peaks):
        return Survey(peaks, 0.0, fits_int8=False, fits_float16=rounding.to_float16(array) is not None)
    fits_float16 = rounding.to_float16(peaks) is not None
    flat = array.ravel("K")
    power = float(flat @ flat) / flat.size
    error = math.sqrt(float(np.mean(np.square(peaks / 127))) / 12 / power) if power else 0.0
    return Survey(np.maximum(peaks, peaks.max() * LEAST_PEAK or 1), error, bool(power), fits_float16)
