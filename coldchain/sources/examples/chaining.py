"""Join the examples of a model with `state` into rollouts: calls of which each feeds the next."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from coldchain.core.records import Example, Signature, Step, TensorSpec
from coldchain.sources import sizes
from coldchain.sources.examples import decoding
from coldchain.sources.examples.state import State, grows, sized, zeros
from coldchain.store.arrays import Arrays, put_arrays, read_arrays
from coldchain.store.rollouts import Call, Rollout, zeros_of

FEWEST_STEPS = 32
STATE_BYTES, FEWEST_JUDGED = 200_000_000, 8  # of a large state, only some steps are stored and compared


@dataclass(eq=False)
class _Chain:
    entry: str
    examples: list[Example]
    made_up: list[Example] = field(default_factory=list)

    @property
    def is_real(self) -> bool:
        return self.examples[0].origin in ("given", "random")


class Chainer:
    """`examples` lack the state, unless the user gave it. `starts` are the indices at which the user's begin anew."""

    def __init__(
        self,
        examples: Sequence[Example],
        starts: Collection[int],
        signatures: Mapping[str, Signature],
        state: State,
        constraints: Sequence[str],
    ) -> None:
        self.examples, self.starts = examples, starts
        self.signatures, self.state, self.constraints = signatures, state, constraints
        self.takes = {entry: [name for name in each.inputs if name in state] for entry, each in signatures.items()}
        takers = [entry for entry in signatures if self.takes[entry]]
        self.stepper = min(takers, key=lambda entry: sum(each.size for each in self._first(entry)[0].values()))
        self.decoding = decoding.recognised(self.stepper, signatures[self.stepper], state, self._first(self.stepper, 8))

    def chained(self) -> list[Example]:
        chains = list(self._chains())
        real = [chain for chain in chains if chain.is_real and chain.entry == self.stepper]
        self._lengthen(max(real, key=lambda chain: len(chain.examples)), real)
        linked = []
        for chain in chains:
            before = self._leading_up_to(chain, real.index(chain), chains) if chain in real else []
            linked += self._linked(chain, before) if self.takes[chain.entry] else chain.examples
        return linked

    def _first(self, entry: str, count: int = 1) -> list[Arrays]:
        own = (each for each in self.examples if each.entry == entry and each.origin in ("given", "random"))
        return [self._without_state(example) for example in islice(own, count)]

    def _without_state(self, example: Example) -> Arrays:
        return {name: array for name, array in read_arrays(example.inputs).items() if name not in self.state}

    def _chains(self) -> Iterator[_Chain]:
        chain, fixed_before = None, None
        for index, example in enumerate(self.examples):
            is_anew = index in self.starts or example.origin in ("cropped", "probe") or not self.takes[example.entry]
            fixed = None
            if self.takes[example.entry]:
                arrays, signature = read_arrays(example.inputs), self.signatures[example.entry]
                words = sizes.dimensions(signature.inputs[name] for name in self.takes[example.entry])
                found = sizes.found_in(self._without_state(example), signature.inputs)
                fixed = {word: found.get(word) for word in words if not grows(word, signature, self.state)}
                is_anew |= self._is_at_start(arrays) or arrays.keys() >= set(self.takes[example.entry])
            if chain and chain.entry == example.entry and fixed == fixed_before and not is_anew:
                chain.examples.append(example)
            else:
                yield (chain := _Chain(example.entry, [example]))
            fixed_before = fixed

    def _is_at_start(self, arrays: Arrays) -> bool:
        position = self.decoding and self.decoding.position
        return position is not None and position in arrays and not arrays[position].min()

    def _lengthen(self, chain: _Chain, others: Sequence[_Chain]) -> None:
        """Drift takes many steps to show, so a short rollout goes on with inputs that have been used before."""
        if (wanted := FEWEST_STEPS - len(chain.examples)) <= 0:
            return
        following: Iterator[Arrays]
        if self.decoding:
            own = [self._without_state(example) for example in chain.examples]
            following = decoding.continued(self.decoding, self.signatures[chain.entry], own, self.constraints)
        else:
            every = [example for each in sorted(others, key=lambda each: each is chain) for example in each.examples]
            last = _shapes(self._without_state(chain.examples[-1]))
            following = cycle(islice((x for x in map(self._without_state, every) if _shapes(x) == last), wanted))
        like = Example(entry=chain.entry, inputs=chain.examples[0].inputs, origin=chain.examples[0].origin)
        chain.made_up = [like.model_copy(update={"inputs": put_arrays(each)}) for each in islice(following, wanted)]

    def _leading_up_to(self, chain: _Chain, number: int, chains: Sequence[_Chain]) -> list[Example]:
        """Other entry points give the first state: an encoder, or one that reads the prompt."""
        first, before = read_arrays(chain.examples[0].inputs), list[Example]()
        lacking = [name for name in self.takes[chain.entry] if name not in first]
        own_outputs = self.signatures[chain.entry].outputs
        wanted = {self.state[name] for name in lacking}
        if self._is_at_start(first):
            wanted -= own_outputs.keys()
        zero = self._zeros(chain.entry, chain.examples[0])
        for entry in sorted(self.signatures, key=lambda entry: bool(self.takes[entry])):
            if entry != chain.entry and wanted & self.signatures[entry].outputs.keys():
                fitting = [each for each in chains if each.entry == entry and each.is_real and self._feeds(each, zero)]
                before += fitting[number % len(fitting)].examples if fitting else []
        return before

    def _feeds(self, chain: _Chain, zero: Mapping[str, TensorSpec]) -> bool:
        """Whether the state that this chain ends with is of that batch size."""
        signature = self.signatures[chain.entry]
        found = sizes.found_in(read_arrays(chain.examples[-1].inputs), signature.inputs)
        stepper = self.signatures[self.stepper]
        shared = sizes.dimensions(spec for name, spec in stepper.inputs.items() if name not in self.state)
        return all(
            found.get(str(given), size) == size
            for name, spec in zero.items()
            if self.state[name] in signature.outputs
            for given, taken, size in zip(
                signature.outputs[self.state[name]].shape or (),
                stepper.inputs[name].shape or (),
                spec.shape or (),
                strict=False,
            )
            if taken in shared and not grows(str(taken), stepper, self.state)
        )

    def _zeros(self, entry: str, example: Example) -> dict[str, TensorSpec]:
        signature = self.signatures[entry]
        found = sizes.found_in(read_arrays(example.inputs), signature.inputs)
        specs = zeros(signature, self.state, found, self.constraints)
        if example.origin in ("cropped", "probe"):  # the state's own dimensions are tried at another size too
            shapes = {name: zeros_of(spec) for name, spec in specs.items()}
            chosen = found | sizes.found_in(shapes, signature.inputs)
            for word in sorted(chosen.keys() - found.keys()):
                chosen = sizes.varied(chosen, word, self.constraints) or chosen
            return {name: sized(signature.inputs[name], chosen) for name in specs}
        return specs

    def _linked(self, chain: _Chain, before: Sequence[Example]) -> list[Example]:
        examples = [*before, *chain.examples, *chain.made_up]
        real = len(examples) - len(chain.made_up)
        firsts = {example.entry: example for example in reversed(examples) if self.takes[example.entry]}
        zero: dict[str, TensorSpec] = {}
        for entry, example in firsts.items():
            zero |= self._zeros(entry, example)
        counts = any("int" in spec.dtype for spec in zero.values()) or bool(self.decoding and self.decoding.position)
        rollout = Rollout(
            state=self.state,
            zeros=zero,
            calls=[
                Call(entry=each.entry, inputs=each.inputs, takes=self.takes[each.entry], made_up=index >= real)
                for index, each in enumerate(examples)
            ],
            decoding=self.decoding,
            counts_positions=counts,
        ).put()
        size = sum(zeros_of(spec).nbytes for spec in zero.values())
        stride = math.ceil(max(len(self.examples), FEWEST_STEPS) / max(FEWEST_JUDGED, STATE_BYTES // max(size, 1)))
        return [
            example.model_copy(update={"step": Step(rollout=rollout, index=index, made_up=index >= real)})
            for index, example in enumerate(examples)
            if index == len(before)
            or (index > len(before) and (example.labels or (len(examples) - 1 - index) % stride == 0))
        ]


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
