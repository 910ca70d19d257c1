"""Choose the calls that a release is validated on. Only one example is in memory at a time."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from coldchain.config.schema import Config, EntryPoint
from coldchain.core import progress
from coldchain.core.errors import ColdchainError
from coldchain.core.records import Example, Signature, TensorSpec
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.sources import sizes, user_code
from coldchain.sources.examples import chaining, making, reading, splitting, state
from coldchain.store.arrays import Arrays, put_arrays, read_arrays
from coldchain.store.rollouts import zeros_of

RANDOM_EXAMPLES = 2
RANDOM_FOR_FEW, FEW_NUMBERS = 8, 128  # two calls do not show what an output of few numbers varies by
HOLD_OUT_FROM, HOLD_OUT_FROM_PIECES = 8, 4
SIZES_SEEN = 32


def collect(config: Config, signatures: dict[str, Signature]) -> list[Example]:
    """Every entry point's examples, in order. Each dynamic dimension runs at two sizes."""
    if config.source.is_tensorflow:  # the JAX frontend has done this before loading the model
        user_code.unload()
    main = DEFAULT_ENTRY if DEFAULT_ENTRY in signatures else next(iter(signatures))
    fed = state.resolved(config.state, signatures)
    examples: list[Example] = []
    starts: set[int] = set()
    for name, signature in signatures.items():
        entry, calls = _entry(config, name), _Calls(name, signature, config.constraints, fed)
        try:
            calls.add_given(entry)
        except reading.ExampleError:
            if name == main or (name in config.entry_points and config.entry_points[name].examples):
                raise
            calls = _Calls(name, signature, config.constraints, fed)  # the top-level examples are for other inputs
        starts |= {len(examples) + index for index in calls.starts}
        examples += calls.completed()
    return chaining.Chainer(examples, starts, signatures, fed, config.constraints).chained() if fed else examples


def sizes_given(config: Config, name: str, inputs: dict[str, TensorSpec]) -> list[sizes.Sizes]:
    """The dynamic dimensions of an entry point's first examples, if it has any that fit."""
    fed = state.inputs_named(config.state, inputs)

    def found(given: reading.Given) -> sizes.Sizes:
        """A state that is left out has the others' batch size, and no other dimension of theirs."""
        known = splitting.sizes_in(given, {name: inputs[name] for name in given.arrays})
        firsts = [spec.shape[0] for spec in inputs.values() if spec.shape]
        rows = next((known[first] for first in firsts if isinstance(first, str) and first in known), 0)
        return {word: rows if word in firsts else 0 for word in sizes.dimensions(inputs.values())} | known

    try:
        return [found(given) for given in islice(reading.given(_entry(config, name), inputs, fed), SIZES_SEEN)]
    except reading.ExampleError:
        return []


def first(config: Config, name: str, signature: Signature) -> Arrays:
    """One call of an entry point."""
    batch = splitting.batch_dimension(signature)
    fed = dict.fromkeys(state.inputs_named(config.state, signature.inputs), "")

    def with_state(arrays: Arrays) -> Arrays:
        specs = state.zeros(signature, fed, sizes.found_in(arrays, signature.inputs), config.constraints)
        return {name: zeros_of(spec) for name, spec in specs.items()} | arrays

    with suppress(reading.ExampleError):  # `collect` reports it, unless the examples are another entry point's
        for given in reading.given(_entry(config, name), signature.inputs, fed):
            specs = {name: signature.inputs[name] for name in given.arrays}
            for arrays, _ in splitting.split(given, specs, batch, config.constraints):
                return with_state(arrays)
    others = {name: spec for name, spec in signature.inputs.items() if name not in fed}
    return with_state(making.random(name, others, sizes.typical(list(others.values()), config.constraints), 0))


def _entry(config: Config, name: str) -> EntryPoint:
    """An entry point without examples of its own tries the top-level ones."""
    entry = config.entries.get(name) or EntryPoint.model_construct(inputs=config.inputs, labels=config.labels)
    return entry if entry.examples else entry.model_copy(update={"examples": config.examples})


class _Calls:
    """The examples of one entry point."""

    def __init__(self, entry: str, signature: Signature, constraints: Sequence[str], fed: Collection[str]) -> None:
        self.entry, self.signature, self.constraints = entry, signature, constraints
        self.inputs = {name: spec for name, spec in signature.inputs.items() if name not in fed}
        self.state = signature.inputs.keys() & set(fed)
        self.starts: list[int] = []  # the examples at which the state begins anew
        self.batch = splitting.batch_dimension(signature)
        self.examples: list[Example] = []
        self.sizes: list[sizes.Sizes] = []
        self.extremes: dict[tuple[str, int], tuple[float, int]] = {}  # by input and sign: the value, and its example

    def add_given(self, entry: EntryPoint) -> None:
        for given in reading.given(entry, self.signature.inputs, self.state):
            specs, start = {name: self.signature.inputs[name] for name in given.arrays}, len(self.examples)
            first_state: Arrays = {}
            for arrays, labels in splitting.split(given, specs, self.batch, self.constraints):
                if len(self.examples) == start:
                    first_state = {name: arrays[name] for name in self.state & arrays.keys()}
                elif all(np.array_equal(arrays[name], array) for name, array in first_state.items()):
                    arrays = {name: arrays[name] for name in self.inputs}  # one state for many calls is the first's
                self._note_extremes(arrays)
                self._add(arrays, "given", labels=None if labels is None else put_arrays({"labels": labels}))
            if given.is_first or len(self.examples) > start + 1:
                self.starts.append(start)
        if entry.examples and not self.examples:
            raise ColdchainError(f"The examples of {self.entry} are empty. Give at least one.")

    def completed(self) -> list[Example]:
        for index in self._held_out():
            self.examples[index] = self.examples[index].model_copy(update={"held_out": True})
        if not self.examples:
            typical = sizes.typical(list(self.inputs.values()), self.constraints)
            for seed in range(self._random_count(typical)):
                self._add(making.random(self.entry, self.inputs, typical, seed), "random")
        first = {name: x for name, x in read_arrays(self.examples[0].inputs).items() if name not in self.state}
        # Outputs can only show that the model listens to its input if they come from inputs of one size.
        distinct = {(example.inputs, str(found)) for example, found in zip(self.examples, self.sizes, strict=True)}
        needs_probe = self.inputs and len(distinct) == len({found for _, found in distinct})
        if other := self._other_sizes():
            self._add(making.resized(first, self.inputs, other), "cropped")
        if needs_probe or (self.inputs and self.state):
            self._add(making.probe(first), "probe")
        return self.examples

    def _random_count(self, typical: sizes.Sizes) -> int:
        if self.state and self.inputs:
            return chaining.FEWEST_STEPS
        shapes = [spec.shape for spec in self.signature.outputs.values() if spec.shape is not None]
        counts = [math.prod(typical.get(n, 1) if isinstance(n, str) else n for n in shape) for shape in shapes]
        return 1 if not self.inputs else RANDOM_FOR_FEW if min(counts, default=0) < FEW_NUMBERS else RANDOM_EXAMPLES

    def _add(self, arrays: Arrays, origin: str, **fields: object) -> None:
        fields |= {"entry": self.entry, "inputs": put_arrays(arrays), "origin": origin}
        self.examples.append(Example.model_validate(fields))
        self.sizes.append(splitting.sizes_in(reading.Given(origin, dict(arrays)), self.inputs))

    def _other_sizes(self) -> sizes.Sizes | None:
        first = other = self.sizes[0]
        for name, size in first.items():
            if other[name] == size and all(found[name] == size for found in self.sizes):
                if (varied := sizes.varied(other, name, self.constraints)) is None:
                    progress.say(f"the constraints allow {name} no size but {size}")
                other = varied or other
        return None if other == first else other

    def _note_extremes(self, arrays: Arrays) -> None:
        for key, value in _extremes(arrays):
            if key not in self.extremes or value > self.extremes[key][0]:
                self.extremes[key] = value, len(self.examples)

    def _held_out(self) -> list[int]:
        """A quarter, evenly spread. Calibration keeps the extremes, or it would clip them."""
        count = len(self.examples)
        are_batches = self.batch and all(found[self.batch] >= splitting.FEWEST_ROWS for found in self.sizes)
        if count < (HOLD_OUT_FROM_PIECES if are_batches else HOLD_OUT_FROM):
            return []
        kept = {index for _, index in self.extremes.values()}
        free = [index for index in range(count) if index not in kept]
        wanted = min(count // 4, len(free))
        return [free[(position + 1) * len(free) // wanted - 1] for position in range(wanted)]


def _extremes(arrays: Arrays) -> Iterator[tuple[tuple[str, int], float]]:
    for name, array in arrays.items():
        if array.dtype.kind in "fiu" and (finite := array[np.isfinite(array)]).size:
            yield (name, 1), float(finite.max())
            yield (name, -1), -float(finite.min())
