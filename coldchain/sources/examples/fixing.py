"""A model as one target sees it, when that target fixes dynamic dimensions."""

from collections.abc import Iterator, Mapping

import numpy as np

from coldchain.config.schema import Config
from coldchain.core.errors import ConfigError
from coldchain.core.records import Blob, Example, Reference, Signature, TensorSpec, Traced
from coldchain.sources import sizes
from coldchain.sources.examples import making, rechaining
from coldchain.sources.examples.splitting import batch_dimension
from coldchain.sources.sizes import Sizes
from coldchain.store.arrays import Arrays, put_arrays, read_arrays
from coldchain.store.rollouts import first_rollout, read_rollout
from coldchain.targets.registry import FORMATS

InputShapes = dict[str, dict[str, tuple[int | None, ...]]]
"""By entry point and input."""


def fixed_sizes(config: Config, traced: Traced) -> dict[str, Sizes]:
    return {
        name: _chosen(name, target.sizes, FORMATS[target.format].cannot_resize(target), traced)
        for name, target in config.targets.items()
    }


def _chosen(name: str, given: Mapping[str, int], needed_by: str | None, traced: Traced) -> Sizes:
    """The sizes that a target gives. A backend that cannot resize gets a batch of one, and needs the others given."""
    specs = [spec for signature in traced.signatures.values() for spec in signature.inputs.values()]
    words = sizes.dimensions(specs)
    if unknown := [word for word in given if word not in words]:
        raise ConfigError(
            f"targets.{name}.sizes names `{unknown[0]}`, which is no dynamic dimension of the inputs. "
            + (f"Choose from {', '.join(words)}." if words else "They have none, so leave `sizes` out.")
        )
    fixed = dict(given)
    if needed_by:
        inner = {size for spec in specs for size in (spec.shape or ())[1:]}
        batches = {batch_dimension(signature) for signature in traced.signatures.values()}
        batches.add("batch")
        fixed = {word: 1 for word in words if word in batches and word not in inner} | fixed
        if left := [word for word in words if word not in fixed]:
            raise ConfigError(
                f"The {needed_by} backend cannot resize inputs, and {', '.join(left)} can vary. "
                f"Give the target `{name}` a size for each, as in `sizes: {{{left[0]}: 128}}`."
            )
    if unmet := sizes.broken(traced.constraints, fixed):
        raise ConfigError(f"The target `{name}` has the sizes {fixed}, but the model needs `{unmet[0]}`. Set `sizes`.")
    return fixed


def input_shapes(traced: Traced, fixed: Sizes) -> InputShapes:
    return {
        entry: {
            name: tuple(fixed.get(size) if isinstance(size, str) else size for size in spec.shape or ())
            for name, spec in signature.inputs.items()
            if fixed.keys() & set(spec.shape or ())
        }
        for entry, signature in traced.signatures.items()
        if fixed
    }


def signatures(traced: Traced, fixed: Sizes) -> dict[str, Signature]:
    return {entry: sizes.fixed_in(signature, fixed) for entry, signature in traced.signatures.items()}


def refitted(traced: Traced, fixed: Sizes) -> Traced:
    """Batches are cut into calls of the fixed size. Other dimensions are cropped or repeated."""
    narrowed = signatures(traced, fixed)
    if first_rollout(traced.examples):
        examples = rechaining.rechained(traced, narrowed, fixed)
    else:
        examples = [piece for example in traced.examples for piece, _ in _pieces(example, None, traced, fixed)]
    if left := [entry for entry in traced.signatures if all(example.entry != entry for example in examples)]:
        raise ConfigError(
            f"A target has the sizes {fixed}, and no example of {left[0]} does. Calls that hand on `state` are not "
            "cropped, so give examples of those sizes, or change `sizes`."
        )
    return traced.model_copy(update={"examples": examples, "signatures": narrowed})


def labelled(traced: Traced, reference: Reference, fixed: Sizes) -> tuple[Traced, Reference]:
    """The labelled examples that fit without cropping, with their rows of the source's answers."""
    pairs = [
        (piece, answer)
        for example, whole in zip(traced.examples, reference.outputs, strict=True)
        for piece, answer in (_pieces(example, whole, traced, fixed) if example.labels else ())
        if piece.labels and answer
    ]
    kept = traced.model_copy(update={"examples": [piece for piece, _ in pairs]})
    return kept, Reference(outputs=[answer for _, answer in pairs])


def _pieces(
    example: Example, answer: Blob | None, traced: Traced, fixed: Sizes
) -> Iterator[tuple[Example, Blob | None]]:
    signature, arrays = traced.signatures[example.entry], read_arrays(example.inputs)
    if example.step:
        calls = read_rollout(example.step.rollout).calls[: example.step.index + 1]
        seen = (sizes.found_in(read_arrays(call.inputs), traced.signatures[call.entry].inputs) for call in calls)
        if all(fixed.get(word, size) == size for each in seen for word, size in each.items()):
            yield example, answer
        return
    own = sizes.found_in(arrays, signature.inputs)
    if not (changed := {word for word in own if fixed.get(word, own[word]) != own[word]}):
        yield example, answer
        return
    if example.origin == "cropped" and own.keys() <= fixed.keys():  # it was only there to try other sizes
        return
    batch = batch_dimension(signature) or ""
    total, step = (own[batch], fixed[batch]) if batch in changed else (1, 1)

    def rows(whole: Arrays, specs: Mapping[str, TensorSpec], start: int) -> Arrays:
        led = [name for name, spec in specs.items() if batch in changed and (spec.shape or ())[:1] == (batch,)]
        return whole | {name: whole[name].take(np.arange(start, start + step), 0, mode="wrap") for name in led}

    labels = read_arrays(example.labels)["labels"] if example.labels and changed == {batch} else None
    for start in range(0, total if example.origin in ("given", "random") else 1, step):
        inputs = making.resized(rows(arrays, signature.inputs, start), signature.inputs, own | fixed)
        piece: dict[str, Blob | None] = {"inputs": put_arrays(inputs), "labels": None, "step": None}
        if labels is not None and start + step <= total:
            piece["labels"] = put_arrays({"labels": np.concatenate(np.split(labels, total)[start : start + step])})
        part = answer and put_arrays(rows(read_arrays(answer), signature.outputs, start))
        yield example.model_copy(update=piece), part
