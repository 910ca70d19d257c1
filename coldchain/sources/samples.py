"""A fixed input that anyone can make again, and the source model's answer to it. Both go into the release.

Examples are private, so the input takes nothing from them but its shapes, which are known to be valid.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import count

import numpy as np

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Example, Sample, SampleInput, SampleOutput, Signature
from coldchain.store.arrays import Array, Arrays, read_arrays
from coldchain.store.rollouts import first_rollout

KEPT = 128  # numbers of each output
LARGEST = 1 << 20  # numbers of input; more would slow every run, for a page that could hardly use them


def taken(
    signatures: Mapping[str, Signature], examples: Sequence[Example], ask: Callable[[Example, Arrays], Arrays]
) -> dict[str, Sample]:
    rollout = first_rollout(examples)
    at_zero = {*rollout.state, rollout.decoding and rollout.decoding.position} if rollout else set()
    samples = {}
    for entry in signatures:
        own = [each for each in examples if each.entry == entry and not (each.step and each.origin == "cropped")]
        example = min(own, key=lambda each: each.inputs.size)
        like = read_arrays(example.inputs)
        inputs = {name: SampleInput(shape=like[name].shape, zeros=name in at_zero) for name in signatures[entry].inputs}
        outputs: Arrays = {}
        if sum(like[name].size for name in inputs if name not in at_zero) <= LARGEST:
            try:
                outputs = ask(example, {name: filled(inputs[name], like[name].dtype) for name in inputs})
            except ColdchainError:  # a model may refuse numbers that mean nothing
                outputs = {}
        kept = {name: _thinned(array) for name, array in outputs.items() if array.dtype.kind in "fiub"}
        samples[entry] = Sample(inputs=inputs, outputs=kept)
    return samples


def filled(wanted: SampleInput, dtype: np.dtype[np.generic]) -> Array:
    """Fractions from 0 to 1, rounded to 0 or 1 for other types. The preview page has the same formula."""
    if dtype.kind == "O":
        return np.full(wanted.shape, b"a", object)
    if wanted.zeros:
        return np.zeros(wanted.shape, dtype)
    hashed = np.arange(1, math.prod(wanted.shape) + 1, dtype=np.uint32) * np.uint32(2654435761)
    fractions = (hashed >> 8).reshape(wanted.shape) / 2**24
    return np.asarray(fractions if dtype.kind in "fc" else fractions >= 0.5, dtype)


def _thinned(array: Array) -> SampleOutput:
    """The stride shares no factor with the size, so that it visits every channel."""
    stride = next(n for n in count(max(1, math.ceil(array.size / KEPT))) if math.gcd(n, array.size) == 1)
    return SampleOutput(shape=array.shape, stride=stride, values=[float(f"{x:.9g}") for x in array.flat[::stride]])
