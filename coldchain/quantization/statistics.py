"""What activations are like on the examples, for every format: its float model runs with probes attached.

A probe gives an activation's range, or a sample of the rows that a layer multiplies, so none outlives its use.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coldchain.core import progress
from coldchain.core.records import Example
from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Model, Value
from coldchain.quantization.plan import BALANCED, COMPENSATED
from coldchain.quantization.weights import Operators, Use, Weight
from coldchain.store.arrays import Array, Arrays, pack, read_arrays, unpack

RANGES, SAMPLED_ROWS = "ranges", "sampled"  # files; the second marks that rows were left out
KINDS = ("lows", "highs", "powers")
ROWS = {BALANCED: 768, COMPENSATED: 12288}  # kept of each layer's input, over all examples
MOST_NUMBERS = 2**25  # in those rows
POSITIONS = 2048  # of one input on one call that leave the runtime
FEWEST_ROWS = 8  # that say anything about a channel
CHECKING_SHARE = 0.2
LOUDEST_ROW = 8  # times the median's norm: an attention sink must not be all that a layer is rounded for


@dataclass(frozen=True)
class Seen:
    """One activation, on each example."""

    lows: Array
    highs: Array
    powers: Array  # mean squares


@dataclass(frozen=True)
class Source:
    """Where a layer's input rows come from."""

    entry: str
    key: str  # the input's place in the graph, which is the same in every process that loads the model
    width: int
    window: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()

    def file(self, workspace: Path) -> Path:
        return workspace / "_".join(map(str, ("rows", self.key, self.width, *self.window, *self.dilations)))


class Statistics:
    def __init__(self, model: Model, weights: Iterable[Weight], operators: Operators) -> None:
        self._operators = operators
        self._model = model
        places = ((entry, node) for entry, graph in model.entries.items() for node in graph.nodes())
        values = ((entry, value) for entry, node in places for value in node.outputs)
        self._places = {value: (entry, str(key)) for key, (entry, value) in enumerate(values)}
        self._inputs: dict[Source, tuple[Value, bool]] = {}
        self.sources = {
            weight: frozenset(source for use in weight.uses if (source := self._source(weight, use)))
            for weight in dict.fromkeys(weights)
        }

    def probed(self, ranged: Iterable[Value] = ()) -> Model:
        """The model with other outputs: the layers' inputs, and the ranges of `ranged`. It adds plain ops."""
        probes: dict[Value, dict[str, Value]] = defaultdict(dict)
        for x in ranged:
            flat = ops.emit("Reshape", [x, ops.vector([-1])], "float32", (x.size,))
            results = (("Min", flat), ("Max", flat), ("Mean", ops.elementwise("Square", flat)))
            probes[x] |= {kind: ops.reduce(*of, [0]) for kind, of in zip(KINDS, results, strict=True)}
        for source, (x, flipped) in self._inputs.items():
            probes[x][_kind(source)] = _cropped(x) if source.window else _rows(x, source.width, flipped)
        outputs: dict[str, dict[str, Value]] = defaultdict(dict)
        for x, (entry, key) in self._places.items():
            for kind, probe in probes.get(x, {}).items():
                outputs[entry][f"{kind}_{key}"] = probe
        entries = {entry: Graph(self._model.entries[entry].inputs, named) for entry, named in outputs.items()}
        return Model(entries, self._model.initializer, self._model.assets)

    def record(
        self, examples: Sequence[Example], call: Callable[[str, Arrays], Arrays], effort: int, workspace: Path
    ) -> None:
        """`call` runs an entry point of the probed model."""
        ranges: dict[str, list[Array]] = defaultdict(list)
        rng = np.random.default_rng(0)
        for source in self._inputs:
            source.file(workspace).write_bytes(b"")
        for number, example in enumerate(examples, 1):
            progress.say(f"calibrating on example {number} of {len(examples)}")
            outputs = call(example.entry, read_arrays(example.inputs))
            for name in (name for name in outputs if name.startswith(KINDS)):
                ranges[name].append(outputs[name])
            for source in (source for source in self._inputs if source.entry == example.entry):
                wanted = min(ROWS[effort], MOST_NUMBERS // (source.width * math.prod(source.window)))
                share = -(-wanted // len(examples))
                if len(rows := _sampled(outputs[f"{_kind(source)}_{source.key}"], source, share, rng)) == share:
                    (workspace / SAMPLED_ROWS).touch()
                with source.file(workspace).open("ab") as file:  # the upper halves, which are bfloat16
                    file.write((rows[np.isfinite(rows).all(1)].view(np.uint32) >> 16).astype(np.uint16).data)
        (workspace / RANGES).write_bytes(pack({name: np.stack(each) for name, each in ranges.items()}))

    def ranges(self, workspace: Path) -> dict[Value, Seen]:
        arrays = unpack((workspace / RANGES).read_bytes())
        return {
            value: Seen(*(arrays[f"{kind}_{key}"].astype(np.float64) for kind in KINDS))
            for value, (_, key) in self._places.items()
            if f"{KINDS[0]}_{key}" in arrays
        }

    def rows(self, weight: Weight, workspace: Path, most: int = ROWS[COMPENSATED]) -> tuple[Array, int] | None:
        """What a weight multiplies, and how many of those rows precede the ones from the last examples."""
        parts = []
        for source in sorted(self.sources[weight], key=lambda source: int(source.key)):
            file, width = source.file(workspace), source.width * math.prod(source.window)
            halves = np.memmap(file, np.uint16, "r") if file.stat().st_size else np.empty(0, np.uint16)
            halves = halves.reshape(-1, width)[:: max(1, halves.size // width // most)]
            parts.append(np.split(halves, [math.ceil(len(halves) * (1 - CHECKING_SHARE))]))
        if sum(len(first) + len(last) for first, last in parts) < FEWEST_ROWS:
            return None
        rows = np.concatenate([part[side] for side in (0, 1) for part in parts], dtype=np.uint32)
        rows = np.left_shift(rows, 16, out=rows).view(np.float32)
        with np.errstate(over="ignore"):
            norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        if not 0 < (typical := np.median(norms[norms > 0]) if norms.any() else 0) < 1e12:
            return None
        rows *= (1 / np.maximum(norms / LOUDEST_ROW, typical))[:, None]
        return rows, sum(len(first) for first, _ in parts)

    def _source(self, weight: Weight, use: Use) -> Source | None:
        if use.x is None or weight.inputs is None or use.node.inputs[use.x] not in self._places:
            return None
        x = use.node.inputs[use.x] if use.window or use.flipped else self._before_picking(use.node.inputs[use.x])
        window = tuple(weight.value.shape[axis] or 1 for axis in use.window)
        source = Source(*self._places[x], weight.inputs, *((window, use.dilations) if math.prod(window) > 1 else ()))
        self._inputs[source] = x, use.flipped
        return source

    def _before_picking(self, x: Value) -> Value:
        """A language model scores only its last position, but which that is varies, so any is as good a sample."""
        picked = x
        while (operator := self._operators.get(picked.op)) and operator.kind in ("reshape", "slice", "gather"):
            whole, where = picked.node.inputs[:2] if operator.kind != "reshape" else (picked.node.inputs[0], None)
            if constants.is_constant(whole) or (whole.inferred_shape or ())[-1:] != x.shape[-1:]:
                break
            if where:
                return x if constants.is_constant(where) else whole
            picked = whole
        return x


def reuse(earlier: Path, workspace: Path) -> bool:
    """Statistics that kept every row of the examples serve a higher effort as they are."""
    if is_whole := (earlier / RANGES).exists() and not (earlier / SAMPLED_ROWS).exists():
        for file in (earlier / RANGES, *earlier.glob("rows_*")):
            (workspace / file.name).symlink_to(file)
    return is_whole


def _kind(source: Source) -> str:
    return "image" if source.window else f"rows{source.width}"


def _rows(x: Value, width: int, flipped: bool) -> Value:
    x = ops.flipped(x) if flipped else x
    count = x.size and x.size // width
    rows = ops.emit("Reshape", [x, ops.vector([-1, width])], "float32", (count, width))
    stride = -(-(count or 1) // POSITIONS) | 1  # odd, so that it meets every column of an image
    return _sliced(rows, [0, 0], [POSITIONS * stride, width], [stride, 1])


def _cropped(image: Value) -> Value:
    """The middle of the first few images."""
    _, height, width, channels = image.shape
    side = math.isqrt(POSITIONS)
    sides = [
        min(size or side, POSITIONS // min(other or side, side)) for size, other in ((height, width), (width, height))
    ]
    begin = [0, *(((size or kept) - kept) // 2 for size, kept in zip((height, width), sides, strict=True)), 0]
    sizes = [max(4, POSITIONS // math.prod(sides)), *sides, channels or 2**30]
    return _sliced(image, begin, [start + size for start, size in zip(begin, sizes, strict=True)], [1] * 4)


def _sliced(x: Value, begin: list[int], end: list[int], strides: list[int]) -> Value:
    parts = zip(x.shape, begin, end, strides, strict=True)
    shape = tuple(None if size is None else len(range(size)[start:stop:step]) for size, start, stop, step in parts)
    return ops.emit("StridedSlice", [x, *map(ops.vector, (begin, end, strides))], x.dtype, shape)


def _sampled(array: Array, source: Source, count: int, rng: np.random.Generator) -> Array:
    """Rows, or an image's windows as rows of [tap, channel]."""
    if not array.size:
        return np.empty((0, 1), np.float32)
    if not source.window:
        return array if len(array) <= count else array[np.sort(rng.choice(len(array), count, replace=False))]
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(source.window, source.dilations, strict=True)]
    pads = [
        (size // 2,) * 2 if size <= 7 or size > side else (0, 0)
        for size, side in zip(reach, array.shape[1:3], strict=True)
    ]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(array, [(0, 0), *pads, (0, 0)]), reach, (1, 2))
    windows = np.moveaxis(windows[..., :: source.dilations[0], :: source.dilations[1]], 3, 5)
    total = math.prod(windows.shape[:3])
    places = np.unravel_index(np.sort(rng.choice(total, min(count, total), replace=False)), windows.shape[:3])
    return np.ascontiguousarray(windows[places].reshape(min(count, total), -1))
