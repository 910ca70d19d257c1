"""A model's rollouts again, for a target that fixes dynamic dimensions."""

from collections.abc import Iterator, Mapping

import numpy as np

from coldchain.core.records import Example, Signature, Traced
from coldchain.sources import sizes
from coldchain.sources.examples import decoding, making
from coldchain.sources.examples.chaining import Chainer
from coldchain.store.arrays import Arrays, put_arrays, read_arrays
from coldchain.store.rollouts import Decoding, first_rollout, read_rollout


def rechained(traced: Traced, signatures: Mapping[str, Signature], fixed: sizes.Sizes) -> list[Example]:
    first = first_rollout(traced.examples)
    assert first
    examples: list[Example] = []
    starts = set()
    for is_start, example in _unchained(traced):
        starts |= {len(examples)} if is_start else set()
        for arrays in _fitted(read_arrays(example.inputs), traced.signatures[example.entry], fixed, first.decoding):
            inputs = put_arrays(arrays)
            labels = example.labels if inputs == example.inputs else None
            examples.append(example.model_copy(update={"inputs": inputs, "labels": labels}))
    return Chainer(examples, starts, signatures, first.state, traced.constraints).chained()


def _unchained(traced: Traced) -> Iterator[tuple[bool, Example]]:
    """The examples as they were given, and whether the state begins anew at each."""
    judged = {(each.step.rollout, each.step.index): each for each in traced.examples if each.step}
    seen = set()
    for example in traced.examples:
        if (step := example.step) is None:
            yield True, example
        elif step.rollout not in seen:
            seen.add(step.rollout)
            for index, call in enumerate(read_rollout(step.rollout).calls):
                skipped = Example(entry=call.entry, inputs=call.inputs, origin=example.origin)
                if index >= step.index and not call.made_up:
                    yield (
                        index == step.index,
                        judged.get((step.rollout, index), skipped).model_copy(update={"step": None}),
                    )


def _fitted(arrays: Arrays, signature: Signature, fixed: sizes.Sizes, parts: Decoding | None) -> Iterator[Arrays]:
    """Tokens are read a few at a time. All else is cropped or repeated."""
    specs = {name: signature.inputs[name] for name in arrays}
    resized = making.resized(arrays, specs, sizes.found_in(arrays, specs) | fixed)
    yield resized
    if parts and parts.tokens in arrays and arrays.keys() <= {parts.tokens, parts.position}:
        width, tokens = decoding.length(resized, parts.tokens), arrays[parts.tokens]
        for at in range(width, decoding.length(arrays, parts.tokens) - width + 1, width):
            rest = making.resized(arrays | {parts.tokens: tokens[..., at:]}, specs, sizes.found_in(resized, specs))
            yield {name: x if name == parts.tokens else np.asarray(x + at, x.dtype) for name, x in rest.items()}
