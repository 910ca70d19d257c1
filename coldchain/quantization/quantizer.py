"""One write's weights in fewer bits. A format says what it can store, and gets codes and scales."""

import math
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from coldchain.core import progress
from coldchain.core.records import Layer, digest_of
from coldchain.graph import constants
from coldchain.graph.ir import Model, Value
from coldchain.quantization import compensating, rounding, transforms, weights
from coldchain.quantization.compensating import Feedback
from coldchain.quantization.plan import BALANCED, BARE, COMPENSATED, TOO_FEW, Plan, Width
from coldchain.quantization.rounding import Quantized, Storage
from coldchain.quantization.splicing import Splicer
from coldchain.quantization.statistics import ROWS, Statistics
from coldchain.quantization.transforms import Transform
from coldchain.quantization.weights import Operators, Weight
from coldchain.store.arrays import Array
from coldchain.store.home import scratch

T = TypeVar("T")

TIED_DAMPING = 0.25  # compensation moves errors to where the layer does not feel them, but a lookup does


@dataclass(frozen=True)
class Scheme:
    """What a format can store in one mode."""

    bits: int
    ladder: Callable[[Weight], Sequence[Storage]]  # the narrowest first
    operators: Operators
    balances_without_examples: bool = False
    spared: Callable[["Quantizer"], Set[Value]] = lambda quantizer: frozenset()  # inputs that no transform may touch


class Quantizer:
    def __init__(self, model: Model, plan: Plan, scheme: Scheme, workspace: Path) -> None:
        self.plan = plan
        self.weights = weights.find(model, scheme.operators) if scheme.bits < 32 else {}
        self._statistics = Statistics(model, self.weights.values(), scheme.operators) if plan.effort else None
        self.seen = self._statistics.ranges(workspace) if self._statistics else {}
        self.layers: dict[str, Layer] = {}
        self._model, self._scheme, self._workspace = model, scheme, workspace
        self._transforms: dict[Weight, Transform] = {}
        self._storages: dict[Weight, Storage | None] = {}
        self._extents: dict[Weight, Array] = {}
        self._feedback: tuple[object, list[Feedback] | None] = None, None  # layers that share an input are neighbours

    def transform(self) -> None:
        """Change, in place and with plain ops, the basis of the layers that then round better."""
        splicer = Splicer(self._model, self._scheme.operators)
        for group in self._groups():
            rounded = {weight: storage for weight in group if (storage := self._planned(weight)) and storage.by_channel}
            narrowest = min(rounded.values(), key=lambda storage: storage.bits, default=None)
            if narrowest and (transform := self._transform_for(group, narrowest)):
                self._transforms |= dict.fromkeys(rounded, transform)
                splicer.add(transform, [use for weight in rounded for use in weight.uses])
        self.seen |= {new: self.seen[old] for old, new in splicer.finish().items() if old in self.seen}

    def storage(self, weight: Weight, noise: float = 0.0) -> Storage | None:
        """How the plan has a weight stored; None is float32.

        This also lists it as a layer, with the `noise` that rounding its activations adds.
        """
        storage = self._planned(weight)
        if (weight.name not in self.layers or noise) and self._narrowest(weight, self._scheme.bits):
            rounded = self.rounded(weight, storage) if storage else None
            error, method = (math.hypot(rounded.error, noise), rounded.method) if rounded else (0.0, "")
            if weight.name not in self.layers or self.layers[weight.name].error < error:
                self.layers[weight.name] = Layer(name=weight.name, size=weight.nbytes, error=error, rounding=method)
        return storage

    def survey(self, bits: Sequence[int]) -> dict[str, list[Width]]:
        """The narrowest width of each layer, and those among `bits`. Few layers will get a wider one, so the error
        of that is found without compensating."""
        groups = {weight: group for group in self._groups() for weight in group}
        found = {}
        for weight in self._share(groups):
            if not (narrowest := self._narrowest(weight, self._scheme.bits)):
                continue
            if weight in groups and narrowest.by_channel:
                self._transforms[weight] = self._transform_for(groups[weight], narrowest)
            wider = (self._narrowest(weight, each) for each in sorted(bits) if each > narrowest.bits)
            found[weight.name] = [
                self._width(weight, each, each == narrowest) for each in dict.fromkeys([narrowest, *wider])
            ]
        return found

    def rounded(self, weight: Weight, storage: Storage, least: Array | None = None, careful: bool = True) -> Quantized:
        """Rounded once, and read from the workspace after that, so that no one has to hold on to it."""
        transform = self._transforms.get(weight, Transform()) if storage.by_channel else Transform()
        effort = min(self.plan.effort, COMPENSATED if careful else BALANCED) * storage.by_channel

        def compute() -> Quantized:
            progress.say(f"{self.plan.mode}: rounding {weight.name}")
            return self._round(weight, storage, transform, least, effort)

        floor = None if least is None else least.tolist()
        return self._remembered([weight.name, storage, _key(transform), floor, effort], compute)

    def _share(self, groups: dict[Weight, list[Weight]]) -> list[Weight]:
        """Dealt out largest first, each to the share that has least. Layers with one input stay together."""
        (own, count), everything = self.plan.share, dict.fromkeys(self.weights.values())
        loads, dealt = [0] * count, dict[Weight, int]()
        for weight in sorted(everything, key=lambda weight: -weight.nbytes):
            dealt[weight] = dealt.setdefault(groups.get(weight, [weight])[0], loads.index(min(loads)))
            loads[dealt[weight]] += weight.nbytes
        return [weight for weight in everything if dealt[weight] == own]

    def _width(self, weight: Weight, storage: Storage | None, careful: bool) -> Width:
        if storage is None:
            return Width(bits=32, size=weight.nbytes, error=0)
        error = self.rounded(weight, storage, careful=careful).error if storage.bits <= 8 else rounding.FLOAT16_ERROR
        return Width(bits=storage.bits, size=storage.size(weight.value.fixed_shape or ()), error=error)

    def _round(
        self, weight: Weight, storage: Storage, transform: Transform, least: Array | None, effort: int
    ) -> Quantized:
        array = constants.evaluate(weight.value)
        if not storage.by_channel:
            return rounding.whole(array, storage)
        window = weight.uses[0].window if storage.axes == weight.axes else ()
        layout = rounding.Layout(array.shape, storage.axes, window)
        matrix = layout.matrix(array)
        compensates = effort >= COMPENSATED and _hears_every_input(matrix)
        matrix = transform.of_weights(matrix)
        seen = self._rows(weight) if storage.axes == weight.axes else None
        if seen is None:
            rounded = rounding.by_channel(matrix, layout, storage, least)
            unseen = compensates and self._statistics and self._statistics.sources[weight]
            return replace(rounded, method=TOO_FEW) if unseen else rounded
        rows, some = transform.of_inputs(seen[0]), transforms.sample(matrix)
        feedback = self._feedback_for(weight, transform) if compensates else None
        powers = np.square(rows).mean(0)
        rounded = rounding.by_channel(matrix, layout, storage, least, powers, feedback)
        rows = transforms.sample(rows)
        signal = float(np.square(rows @ some.T).mean()) or math.inf
        of_inputs = transforms.input_noise(rows, some) / len(some) if storage.rounds_inputs else 0
        method = "compensated" if feedback else TOO_FEW if compensates else "nearest"
        return replace(rounded, error=math.sqrt((rounded.error**2 + of_inputs) / signal), method=method)

    def _feedback_for(self, weight: Weight, transform: Transform) -> list[Feedback] | None:
        assert self._statistics
        key = self._statistics.sources[weight], _key(transform), weight.is_looked_up
        if self._feedback[0] != key and (seen := self._statistics.rows(weight, self._workspace)):
            fitting, checking = np.split(transform.of_inputs(seen[0]), [seen[1]])
            self._feedback = key, compensating.feedback(fitting, checking, TIED_DAMPING * weight.is_looked_up)
        return self._feedback[1] if self._feedback[0] == key else None

    def _rows(self, weight: Weight) -> tuple[Array, int] | None:
        return self._statistics.rows(weight, self._workspace, ROWS[BALANCED]) if self._statistics else None

    def _groups(self) -> list[list[Weight]]:
        """The weights that can be transformed. Those that share their inputs share the transform."""
        groups: dict[object, list[Weight]] = defaultdict(list)
        if (self.plan.effort or self._scheme.balances_without_examples) and self.plan.thrift < BARE:
            spared = self._scheme.spared(self)
            for weight in dict.fromkeys(self.weights.values()):
                inputs = frozenset(use.node.inputs[use.x] for use in weight.uses if use.x is not None)
                if weight.inputs and not (inputs and inputs <= spared) and self._holds(weight, Storage("int8")):
                    sources = self._statistics.sources[weight] if self._statistics else None
                    groups[(inputs, sources, weight.uses[0].window, weight.inputs) if inputs else weight].append(weight)
        return list(groups.values())

    def _transform_for(self, group: Sequence[Weight], storage: Storage) -> Transform:
        def compute() -> Transform:
            first, matrices = group[0], []
            for weight in group:
                array = constants.evaluate(weight.value)
                matrices.append(rounding.Layout(array.shape, weight.axes, weight.uses[0].window).matrix(array))
            seen, only_looked_up = self._rows(first), all(use.x is None for use in first.uses)
            if seen or (only_looked_up and self.plan.effort):
                may_rotate = self.plan.effort >= COMPENSATED and all(map(_hears_every_input, matrices))
                may_rotate = may_rotate and all(use.can_rotate for each in group for use in each.uses)
                return transforms.choose(matrices, seen and seen[0], first.inputs or 0, storage, may_rotate)
            balances = self._scheme.balances_without_examples and not first.is_looked_up and not first.uses[0].window
            return transforms.from_weights(matrices) if balances else Transform()

        key = [weight.name for weight in group], storage.bits, storage.block, self.plan.effort
        return self._remembered(key, compute)

    def _planned(self, weight: Weight) -> Storage | None:
        if weight not in self._storages:
            self._storages[weight] = self._narrowest(weight, self.plan.bits.get(weight.name, self._scheme.bits))
        return self._storages[weight]

    def _narrowest(self, weight: Weight, bits: int) -> Storage | None:
        ladder = sorted(self._scheme.ladder(weight), key=lambda each: (each.bits, each.block * self.plan.thrift))
        return next((each for each in ladder if each.bits >= bits and self._holds(weight, each)), None)

    def _holds(self, weight: Weight, storage: Storage) -> bool:
        if weight not in self._extents:
            self._extents[weight] = self._remembered(
                weight.name, lambda: rounding.extent(constants.evaluate(weight.value))
            )
        return storage.holds(*self._extents[weight])

    def _remembered(self, key: object, compute: Callable[[], T]) -> T:
        """The workspace is a folder of this run's own, so it may hold pickles."""
        file = self._workspace / digest_of(key)
        if file.exists():
            return cast("T", pickle.loads(file.read_bytes()))
        result, part = compute(), file.with_suffix(f".{os.getpid()}")
        part.write_bytes(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
        part.replace(file)
        return result


def _hears_every_input(matrix: Array) -> bool:
    """An input whose weights are all zero may hold anything, such as a mask, so it must not be mixed in."""
    return bool(matrix.any(0).all())


def _key(transform: Transform) -> str:
    return digest_of(None if transform.factors is None else transform.factors.tobytes().hex(), transform.rotation)


@contextmanager
def quantizing(model: Model, plan: Plan, scheme: Scheme) -> Iterator[Quantizer]:
    with scratch() as folder:
        yield Quantizer(model, plan, scheme, plan.workspace or folder)
