"""A model with `state`, rolled forward call by call on the state that it gave itself."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from coldchain.core.records import Blob, Example, Record, TensorSpec
from coldchain.store import blobs
from coldchain.store.arrays import Array, Arrays, read_arrays


class Decoding(Record):
    """The parts of a model that generates tokens. It also goes into `manifest.json`, a stored format."""

    entry: str
    tokens: str
    scores: str  # the output that chooses the next token: logits or probabilities, or the token itself
    position: str | None = None  # the input that counts the tokens so far


class Call(Record):
    entry: str
    inputs: Blob  # without the state, unless the user gave that too
    takes: list[str]  # the entry point's inputs that are state
    made_up: bool = False  # it continues the examples


class Rollout(Record):
    """Calls that follow one another. It lies in the store, and each of its examples names it."""

    state: dict[str, str]  # each input, and the output that feeds it
    zeros: dict[str, TensorSpec]  # the state at first
    calls: list[Call]
    decoding: Decoding | None = None
    counts_positions: bool = False  # so its state may be a cache that fills up

    def put(self) -> Blob:
        return blobs.put_bytes(self.model_dump_json().encode())


@lru_cache(maxsize=8)
def read_rollout(blob: Blob) -> Rollout:
    return Rollout.model_validate_json(blobs.read(blob))


def first_rollout(examples: Iterable[Example]) -> Rollout | None:
    """All of a model's rollouts have the same `state` and `decoding`."""
    return next((read_rollout(example.step.rollout) for example in examples if example.step), None)


def zeros_of(spec: TensorSpec) -> Array:
    return np.zeros([int(size) for size in spec.shape or ()], spec.dtype)


class Roller:
    """Calls a model on examples, making first the calls that lead up to each. In order, none is made twice."""

    def __init__(self, call: Callable[[str, Arrays], Arrays]) -> None:
        self._call = call
        self._rollout: Blob | None = None
        self._done = 0
        self._state: Arrays = {}

    def run(self, example: Example) -> tuple[Arrays, Arrays]:
        """The inputs, with the model's own state, and the outputs."""
        if (step := example.step) is None:
            inputs = read_arrays(example.inputs)
            return inputs, self._call(example.entry, inputs)
        rollout = read_rollout(step.rollout)
        if step.rollout != self._rollout or step.index < self._done:
            self._rollout, self._done = step.rollout, 0
            self._state = {name: zeros_of(spec) for name, spec in rollout.zeros.items()}
        for call in rollout.calls[self._done : step.index + 1]:
            inputs = {name: self._state[name] for name in call.takes} | read_arrays(call.inputs)
            outputs = self.advance(rollout, call, inputs)
            self._state |= {name: inputs[name] for name in call.takes}
            for name, spec in rollout.zeros.items():
                if rollout.state[name] in outputs:  # a 16-bit state comes out as float32
                    self._state[name] = np.asarray(outputs[rollout.state[name]], spec.dtype)
            self._done += 1
        return inputs, outputs

    def forget(self) -> None:
        self._rollout = None

    def advance(self, rollout: Rollout, call: Call, inputs: Arrays) -> Arrays:
        return self._call(call.entry, inputs)
