"""Each constant in the type that it is stored in, and the ops that bring it back to float32."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value, in_order
from coldchain.quantization.quantizer import Quantizer, Scheme
from coldchain.quantization.rounding import FLOAT16, Storage
from coldchain.quantization.weights import TENSORFLOW, identity
from coldchain.store.arrays import Array


@dataclass(frozen=True)
class Stored:
    """Stands for `cast(codes, dtype) * scale`."""

    codes: Value
    dtype: str
    scale: Value | None = None
    all_zero: bool = False

    @property
    def narrow(self) -> bool:
        return self.codes.dtype != self.dtype


def scheme(mode: str) -> Scheme:
    bits = {"int8": 8, "float16": 16, "none": 32}[mode]
    return Scheme(bits, lambda weight: [Storage("int8", weight.axes), FLOAT16], TENSORFLOW)


def inline(array: Array, name: str) -> Value:
    """A `Const` of any size."""
    dtype = "string" if array.dtype == object else array.dtype.name
    return Node("Const", [], [(dtype, array.shape)], {"value": array}, name).output


def opaque(value: Value) -> Value:
    """The same tensor behind a stateful op, so that TensorFlow cannot fold it when the model is loaded."""
    return ops.emit("GuaranteeConst", [value], value.dtype, value.inferred_shape)


def widen(codes: Value, scale: Value | None, dtype: str, after: list[Node]) -> Value:
    wide = ops.cast(codes, dtype)
    wide.node.after = after
    return wide if scale is None else ops.emit("Mul", [wide, scale], dtype, codes.inferred_shape)


class Weights:
    """Evaluates and rounds each distinct constant once. `place` decides where a large tensor lies."""

    def __init__(self, quantizer: Quantizer, place: Callable[[Array, str], Value]) -> None:
        self._quantizer = quantizer
        self._place = place
        self._by_identity: dict[str, Stored] = {}
        self._by_value: dict[Value, Stored] = {}

    def __getitem__(self, value: Value) -> Stored:
        if value not in self._by_value:
            key = identity(value)
            if key not in self._by_identity:
                self._by_identity[key] = self._store(value)
            self._by_value[value] = self._by_identity[key]
        return self._by_value[value]

    def _store(self, value: Value) -> Stored:
        codes, scale = self._rounded(value) or (_as_saved(value, constants.evaluate(value)), None)
        name = constants.label(value)
        stored = self._place(codes, name) if codes.nbytes >= ops.LARGE_BYTES else inline(codes, name)
        if stored.dtype == value.dtype:
            return Stored(stored, value.dtype, all_zero=value.dtype.startswith("float") and not codes.any())
        return Stored(opaque(stored), value.dtype, None if scale is None else inline(scale, f"{name}/int8_scale"))

    def _rounded(self, value: Value) -> tuple[Array, Array | None] | None:
        weight = self._quantizer.weights.get(value)
        if not weight or not (storage := self._quantizer.storage(weight)):
            return None
        rounded = self._quantizer.rounded(weight, storage)
        return rounded.codes, None if storage == FLOAT16 else rounded.scales


def _as_saved(value: Value, array: Array) -> Array:
    """A large weight that was saved in 16 or 8 bits stays so, unless arithmetic on it needs more."""
    saved = next((node.output.dtype for node in in_order([value.node]) if node.op == "ImmutableConst"), None)
    if saved is None or value.dtype != "float32" or np.dtype(saved).itemsize >= array.itemsize:
        return array
    with np.errstate(all="ignore"):
        narrow = array.astype(saved)
    return narrow if np.array_equal(narrow.astype(array.dtype), array) else array
