"""The least and greatest number that each value can hold, whatever the inputs are. NaNs are left out of account."""

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Graph, Node, Value

LARGEST_SIZE = 2**30
"""No tensor has more elements: as float32 they would fill the 4 GiB that wasm addresses."""
LARGEST_FLOAT = float(np.finfo(np.float32).max)
ROUNDING = 1 + 2.0**-16


class Bounds(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high

    def clipped(self, other: "Bounds") -> "Bounds":
        return Bounds(*(min(max(end, other.low), other.high) for end in self))


ANY = Bounds(-math.inf, math.inf)

# Ops whose results are some of the numbers in these operands, or else zero.
MOVING = {
    **dict.fromkeys(("BroadcastTo", "ExpandDims", "GatherNd", "GatherV2", "Identity", "MirrorPad"), slice(1)),
    **dict.fromkeys(("Pad", "Reshape", "ReverseV2", "Slice", "SplitV", "Squeeze", "StridedSlice"), slice(1)),
    **dict.fromkeys(("Tile", "Transpose", "Unpack", "ReverseSequence", "EnsureShape"), slice(1)),
    **dict.fromkeys(("Fill", "Select", "SelectV2", "Split"), slice(1, None)),
    **dict.fromkeys(("PadV2", "TensorScatterUpdate"), slice(None, None, 2)),
    **dict.fromkeys(("OneHot", "SparseToDense"), slice(2, None)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
}
COUNTING = ("ArgMax", "ArgMin", "Rank", "Shape", "ShapeN", "Size", "Where")
ON_SIZES = ("AddV2", "Sub", "Mul", "Prod", "FloorDiv", "FloorMod", "Maximum", "Minimum", "Cast", *MOVING)


def of_type(dtype: str) -> Bounds:
    if dtype == "bool":
        return Bounds(0, 1)
    return Bounds(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.startswith(("int", "uint")) else ANY


def hull(numbers: Iterable[float]) -> Bounds:
    ends = list(numbers)
    return ANY if any(map(math.isnan, ends)) else Bounds(min(ends), max(ends))


def _at_corners(function: Callable[..., float]) -> Callable[..., Bounds]:
    """For a function that only rises or only falls along each operand."""
    return lambda *operands: hull(function(*corner) for corner in product(*operands))


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    return ANY if b.low <= 0 <= b.high else hull(x / y for x, y in product(a, b))


def _floored_quotient(a: Bounds, b: Bounds) -> Bounds:
    if isinstance(a.low, float):
        return ANY
    divisors = [y for y in (*b, -1, 1) if y and b.low <= y <= b.high] or [1]
    return hull(x // y for x, y in product(a, divisors))


def _remainder(a: Bounds, b: Bounds) -> Bounds:
    return a if a.low >= 0 and a.high < b.low else hull([0, *b])


def _compared(
    always: Callable[[Bounds, Bounds], bool], never: Callable[[Bounds, Bounds], bool]
) -> Callable[..., Bounds]:
    """A NaN makes any comparison of floats false."""
    return lambda a, b: Bounds(int(always(a, b) and not isinstance(a.low, float)), int(not never(a, b)))


def _masked(a: Bounds, b: Bounds) -> Bounds:
    masks = [x.high for x in (a, b) if x.low >= 0]
    return Bounds(0, min(masks)) if masks else _same_width(a, b)


def _same_width(*operands: Bounds) -> Bounds:
    power = 2 ** max(int(max(~int(x.low), x.high)).bit_length() for x in operands)
    return Bounds(-power if min(x.low for x in operands) < 0 else 0, power - 1)


def _rounded(x: Bounds, *_: Bounds) -> Bounds:
    return Bounds(x.low - 1, x.high + 1)


_times = _at_corners(lambda a, b: a * b)
RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("Ceil", "Floor", "Rint", "Round"), _rounded),
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Tanh"), lambda x: Bounds(-1, 1)),
    **dict.fromkeys(("Sigmoid", "Softmax"), lambda x: Bounds(0, 1)),
    **dict.fromkeys(("Max", "Min", "TopKV2"), lambda x, _: x),
    **dict.fromkeys(("BitwiseOr", "BitwiseXor"), _same_width),
    **dict.fromkeys(("Mod", "TruncateMod"), lambda a, b: Bounds(-b.magnitude, b.magnitude)),
    "Abs": lambda x: Bounds(0, x.magnitude),
    "AddV2": _at_corners(lambda a, b: a + b),
    "Atan2": lambda a, b: Bounds(-math.pi, math.pi),
    "BitwiseAnd": _masked,
    "Cast": lambda x: x,
    "ClipByValue": lambda x, low, high: hull([*low, *high]),
    "Equal": _compared(lambda a, b: a == b == (a.low, a.low), lambda a, b: a.high < b.low or b.high < a.low),
    "FloorDiv": _floored_quotient,
    "FloorMod": _remainder,
    "Greater": _compared(lambda a, b: a.low > b.high, lambda a, b: a.high <= b.low),
    "Invert": _at_corners(lambda x: -1 - x),
    "Less": _compared(lambda a, b: a.high < b.low, lambda a, b: a.low >= b.high),
    "Maximum": _at_corners(max),
    "Minimum": _at_corners(min),
    "Mul": _times,
    "Neg": _at_corners(lambda x: -x),
    "Range": lambda start, limit, step: hull([*start, *limit]),
    "RealDiv": _quotient,
    "Relu": _at_corners(lambda x: max(x, 0)),
    "Relu6": lambda x: Bounds(0, 6),
    "Square": lambda x: Bounds(0, x.magnitude * x.magnitude),
    "Sub": _at_corners(lambda a, b: a - b),
}


class Analysis:
    """The bounds of one graph's values, worked out as they are asked for.

    `unknown(value)` bounds an input, or the result of an op that has no rule here.
    """

    def __init__(self, graph: Graph, unknown: Callable[[Value], Bounds] = lambda value: of_type(value.dtype)) -> None:
        self._unknown = unknown
        self._found: dict[Value, Bounds] = {}
        self._sizes: set[Value] = set()  # worked out from shapes alone, which keeps them small
        for node in graph.nodes():
            if node.op in ("Shape", "ShapeN", "Size") or (node.op in ON_SIZES and self._works_on_sizes(node)):
                self._sizes.update(value for value in node.outputs if "int" in value.dtype)

    def __getitem__(self, value: Value) -> Bounds:
        pending = [value]
        while pending:
            missing = [x for x in self._operands(pending[-1]) if x not in self._found]
            if missing:
                pending += missing
            elif (last := pending.pop()) not in self._found:
                self._found[last] = self._in_type(last, self._derived(last))
        return self._found[value]

    def moved(self, node: Node) -> list[Value]:
        """The operands whose numbers a moving op can hand on."""
        sources = node.inputs[MOVING[node.op]]
        if node.op in ("Select", "SelectV2"):
            return [x for x, taken in zip(sources, (1, 0), strict=True) if taken in self[node.inputs[0]]]
        return sources

    def _works_on_sizes(self, node: Node) -> bool:
        def is_small(x: Value) -> bool:
            return x.op == "Const" and "int" in x.dtype and self[x].magnitude <= 2**16

        return not self._sizes.isdisjoint(node.inputs) and all(x in self._sizes or is_small(x) for x in node.inputs)

    def _operands(self, value: Value) -> list[Value]:
        ruled = value.op in RULES or value.op in MOVING or value.op in ("Sum", "Cumsum")
        return value.node.inputs if ruled and not _is_numbers(value) else []

    def _derived(self, value: Value) -> Bounds:
        node = value.node
        if _is_numbers(value):
            array = constants.evaluate(value)
            array = array if array.dtype.kind in "iu" else array.astype(np.float64 if value.dtype != "bool" else int)
            return hull([np.fmin.reduce(array, None).item(), np.fmax.reduce(array, None).item()] if array.size else [0])
        if node.op == "StringToHashBucketFast":
            return Bounds(0, node.attrs["num_buckets"] - 1)
        if node.op in COUNTING or (node.op in ("TopKV2", "Unique") and value.index):
            return Bounds(0, _count(node.inputs[0]) if node.op.startswith(("Arg", "Top")) else LARGEST_SIZE)
        if node.op in MOVING:
            return hull([*(end for x in self.moved(node) for end in self[x]), *[0] * (node.op == "Pad")])
        if node.op in ("Sum", "Cumsum"):
            return _times(hull([0, *self[node.inputs[0]]]), Bounds(1, _count(node.inputs[0]) or 1))
        if node.op in RULES:
            return RULES[node.op](*(self[x] for x in node.inputs))
        return self._unknown(value)

    def _in_type(self, value: Value, found: Bounds) -> Bounds:
        """Integers wrap, and floats round."""
        whole = of_type(value.dtype)
        if value in self._sizes:
            found = found.clipped(Bounds(-LARGEST_SIZE, LARGEST_SIZE))
        if whole is ANY:
            if value.dtype not in ("float32", "float64"):
                return ANY
            found = Bounds(*(math.copysign(math.inf, end) if abs(end) > LARGEST_FLOAT else end for end in found))
            exact = value.op in (*MOVING, "Maximum", "Minimum") or _is_numbers(value)
            return hull(end * factor for end in found for factor in ((1.0,) if exact else (ROUNDING, 1 / ROUNDING)))
        if not found.within(whole) or (value.dtype == "bool" and value.op == "Cast"):
            return whole
        return Bounds(int(found.low), int(found.high))


def _is_numbers(value: Value) -> bool:
    return ("int" in value.dtype or "float" in value.dtype or value.dtype == "bool") and constants.is_constant(value)


def _count(x: Value) -> int:
    return LARGEST_SIZE if x.size is None else x.size
