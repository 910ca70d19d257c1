"""One write's weights in fewer bits. A format says what it can store, and gets codes and scales."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from coldchain.core import progress
from coldchain.core.records import Layer, digest_of
from coldchain.graph import constants, ops
from coldchain.graph.ir import Model, Value
from coldchain.quantization import balancing, rounding, statistics, weights
from coldchain.quantization.plan import Plan
from coldchain.quantization.rounding import Quantized, Storage
from coldchain.quantization.weights import Operators, Weight
from coldchain.store.arrays import Array, Arrays, pack, unpack
from coldchain.store.home import scratch


class Quantizer:
    def __init__(self, model: Model, plan: Plan, operators: Operators, workspace: Path) -> None:
        self.plan = plan
        self.weights = weights.find(model, operators) if plan.mode != "none" else {}
        self.seen = statistics.load(model, workspace) if plan.calibrated else {}
        self.layers: dict[str, Layer] = {}
        self._workspace = workspace
        self._factors: dict[Weight, Array] = {}

    def balance(self, spared: Set[Value] = frozenset()) -> None:
        """Multiply the inputs of dense layers, in place and with plain ops. Their integer codes then undo that."""
        groups: dict[frozenset[Value], list[Weight]] = defaultdict(list)
        for weight in dict.fromkeys(self.weights.values()):
            if weight.is_dense:
                groups[frozenset(use.node.inputs[use.x or 0] for use in weight.uses)].append(weight)
        for inputs, group in groups.items():
            if inputs <= spared or (factors := self._factors_for(group, inputs)) is None:
                continue
            self._factors |= dict.fromkeys(group, factors)
            scaled: dict[tuple[Value, bool], Value] = {}
            for use in (use for weight in group if weight.name not in self.plan.keep for use in weight.uses):
                x, vector = use.node.inputs[use.x or 0], factors[:, None] if use.flipped else factors
                product = ops.mul(x, ops.const(vector, name="factors"))
                use.node.inputs[use.x or 0] = scaled.setdefault((x, use.flipped), product)

    def choose(self, weight: Weight, ladder: Sequence[Storage], noise: float = 0.0) -> Storage | None:
        """The first storage that can hold the weight, or the next if the plan keeps it. None is float32.

        This also lists it as a layer, with the `noise` that rounding its activations adds.
        """
        possible = ((storage, rounded) for storage in ladder if (rounded := self.rounded(weight, storage)))
        storage, rounded = next(possible, (None, None))
        if rounded is None:
            return None
        layer = Layer(name=weight.name, size=weight.nbytes, error=float(np.hypot(rounded.error, noise)))
        self.layers[weight.name] = max(layer, self.layers.get(weight.name, layer), key=lambda each: each.error)
        return next(possible, (None, None))[0] if weight.name in self.plan.keep else storage

    def rounded(self, weight: Weight, storage: Storage, least: Array | None = None) -> Quantized | None:
        """Rounded once, and read from the workspace after that, so that no one has to hold on to it."""
        factors = self._factors.get(weight) if storage.bits <= 8 else None

        def compute() -> Arrays:
            progress.say(f"{self.plan.mode}: rounding {weight.name}")
            array = constants.evaluate(weight.value)
            array = array if factors is None else array / np.expand_dims(factors, weight.axes)
            window = weight.uses[0].window if storage.axes == weight.axes else ()
            result = rounding.quantize(array, storage, window, least)
            return {name: np.asarray(part) for name, part in vars(result).items()} if result else {}

        key = [weight.name, storage, *(None if each is None else each.tolist() for each in (factors, least))]
        parts = self._remembered(key, compute)
        return Quantized(parts["codes"], parts["scales"], float(parts["error"]), int(parts["zero"])) if parts else None

    def _factors_for(self, group: Sequence[Weight], inputs: frozenset[Value]) -> Array | None:
        def compute() -> Arrays:
            matrices = [np.moveaxis(constants.evaluate(weight.value), weight.axes[0], 0) for weight in group]
            if any(map(rounding.has_sentinels, matrices)):
                return {}
            seen = [each.squares for x, each in self.seen.items() if x in inputs]
            factors = balancing.factors(matrices, np.concatenate(seen).mean(0) if seen else None)
            if factors is None or any(rounding.has_sentinels(each / factors) for each in matrices):
                return {}
            return {"factors": factors}

        return self._remembered([[weight.name for weight in group], self.plan.calibrated], compute).get("factors")

    def _remembered(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        file = self._workspace / digest_of(key)
        if file.exists():
            return unpack(file.read_bytes())
        arrays = compute()
        file.with_suffix(".part").write_bytes(pack(arrays))
        file.with_suffix(".part").replace(file)
        return arrays


@contextmanager
def quantizing(model: Model, plan: Plan, operators: Operators = weights.TENSORFLOW) -> Iterator[Quantizer]:
    with scratch() as folder:
        yield Quantizer(model, plan, operators, plan.workspace or folder)
