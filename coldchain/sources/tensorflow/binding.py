"""Which of a source's signatures, inputs and outputs are released, and under which names."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from coldchain.config.schema import Config, EntryPoint
from coldchain.core.errors import ColdchainError
from coldchain.core.records import Record, Signature, TensorSpec
from coldchain.graph.ir import DEFAULT_ENTRY, Shape
from coldchain.sources import names

if TYPE_CHECKING:
    from coldchain.sources.tensorflow.opened import OpenedSource

UNNAMED = ""
"""The word of a dynamic dimension that the config does not name."""


class Declared(Record):
    """An input as the config has it. What it leaves out, the source decides."""

    shape: tuple[int | str, ...]
    dtype: str | None


class Wishes(Record):
    """All that a config says about one entry point's graph."""

    inputs: dict[str, Declared] = {}
    outputs: dict[str, str] | None = None


class Request(Record):
    """All that a config says about the model's graph, so it is also the key of a conversion."""

    signatures: list[str] | None = None
    entries: dict[str, Wishes] = {DEFAULT_ENTRY: Wishes()}


class Need(Record):
    """A constraint that the source turned out to have, before the inputs' axes have their words."""

    constraint: str
    axes: dict[str, tuple[str, int]]  # the input and axis that each word in it stands for

    def in_words_of(self, signature: Signature) -> str:
        words = {word: str((signature.inputs[name].shape or ())[axis]) for word, (name, axis) in self.axes.items()}
        return re.sub(r"\w+", lambda found: words.get(found[0], found[0]), self.constraint)


class Binding(Record):
    """One entry point, and the source's name for it and for each of its inputs and outputs."""

    signature: Signature
    source: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    state: dict[str, str] = {}  # that the source kept in variables
    needs: list[Need] = []
    unread: list[str] = []  # why a module from jax2tf stays as it is, which only TensorFlow can run


def request_of(config: Config) -> Request:
    def wishes(entry: EntryPoint) -> Wishes:
        declared = [
            Declared(shape=tuple(leaf.shape), dtype=leaf.dtype if "dtype" in leaf.model_fields_set else None)
            for _, leaf in names.walk(entry.inputs)
        ]
        return Wishes(inputs=dict(zip(names.input_paths(entry.inputs), declared, strict=True)), outputs=entry.outputs)

    entries = {name: wishes(entry) for name, entry in config.entries.items()}
    return Request(signatures=config.source.signatures, entries=entries)


def choose_signatures(request: Request, offered: Sequence[str]) -> dict[str, tuple[str, Wishes]]:
    """For each entry point, the source's signature and the config's wishes. A lone one is `serving_default`."""
    if not offered:
        raise ColdchainError("The SavedModel has no signature. Save it again with tf.saved_model.save(signatures=...).")
    listed = f"It has {', '.join(offered)}."
    named = [name for name in request.entries if name != DEFAULT_ENTRY]
    chosen = request.signatures or []
    if not chosen and DEFAULT_ENTRY in request.entries:
        if DEFAULT_ENTRY not in offered and len(offered) > 1:
            raise ColdchainError(f"The model has no {DEFAULT_ENTRY}. {listed} Choose with `source.signatures`.")
        chosen = [DEFAULT_ENTRY if DEFAULT_ENTRY in offered else offered[0]]
    chosen = list(dict.fromkeys([*chosen, *named]))
    if missing := [name for name in chosen if name not in offered]:
        raise ColdchainError(f"The model has no signature {', '.join(missing)}. {listed} Choose among those.")
    top_level = request.entries.get(DEFAULT_ENTRY, Wishes())
    if len(chosen) == 1 and not named:
        return {DEFAULT_ENTRY: (chosen[0], top_level)}
    main = DEFAULT_ENTRY if DEFAULT_ENTRY in chosen else chosen[0]
    return {name: (name, request.entries.get(name, top_level if name == main else Wishes())) for name in chosen}


def bind_inputs(program: OpenedSource, signature: str, wishes: Wishes) -> dict[str, tuple[str, TensorSpec]]:
    """By released name: the source's name, and the input as narrowed by the config."""
    own = program.inputs(signature)
    new, spare = (
        [name for name in wishes.inputs if name not in own],
        [name for name in own if name not in wishes.inputs and name not in program.state],
    )
    if new and (len(new) != len(spare) or (len(new) > 1 and not program.ordered_inputs)):
        raise ColdchainError(
            f"`inputs` has {', '.join(new)}, but the model's inputs are {', '.join(own)}. "
            "Use those names, or leave `inputs` out."
        )
    renamed = dict(zip(spare, new, strict=False))
    bound = {}
    for name, (dtype, shape) in own.items():
        released = renamed.get(name, name)
        spec = spec_of(dtype, shape)
        declared = wishes.inputs.get(released)
        bound[released] = name, _narrowed(released, spec, declared) if declared else spec
    return bound


def bind_outputs(offered: Collection[str], wishes: Wishes) -> dict[str, str]:
    chosen = wishes.outputs or {name: name for name in offered}
    if missing := [name for name in chosen.values() if name not in offered]:
        raise ColdchainError(
            f"`outputs` asks for {', '.join(missing)}, but the model's outputs are {', '.join(offered)}. Use those."
        )
    return chosen


def spec_of(dtype: str, shape: Shape | None) -> TensorSpec:
    return TensorSpec(dtype=dtype, shape=shape and tuple(UNNAMED if size is None else size for size in shape))


def name_dimensions(config: Config, entry: str, signature: Signature) -> Signature:
    """TensorFlow does not say which dynamic dimensions are equal. Those on the same axis of different inputs
    are taken to be, unless the examples show otherwise."""
    from coldchain.sources.examples import sizes_given

    apart = _worded(signature.inputs, {})
    seen = sizes_given(config, entry, apart)
    shared: dict[tuple[str, int], str] = {}
    words: dict[tuple[int, tuple[int, ...]], str] = {}
    for name, spec in signature.inputs.items():
        for axis, (size, own) in enumerate(zip(spec.shape or (), apart[name].shape or (), strict=True)):
            if isinstance(own, str):
                first = size == UNNAMED and not any(at == axis for at, _ in words)
                common = f"axis_{axis}" if axis else "batch"
                word = words.setdefault((axis, tuple(sizes[own] for sizes in seen)), common if first else own)
                shared[name, axis] = word
    leading = [word for (axis, _), word in words.items() if axis == 0]
    batched = {(name, 0): leading[0] for name in signature.outputs} if len(leading) == 1 else {}
    return Signature(inputs=_worded(signature.inputs, shared), outputs=_worded(signature.outputs, batched))


def _worded(specs: dict[str, TensorSpec], shared: dict[tuple[str, int], str]) -> dict[str, TensorSpec]:
    """Each unnamed dimension with the word that it shares, or else one of its own."""

    def shape(name: str, sizes: tuple[int | str, ...]) -> tuple[int | str, ...]:
        words = [shared.get((name, at)) or re.sub(r"\W", "_", f"axis_{at}_of_{name}") for at in range(len(sizes))]
        return tuple(word if size == UNNAMED else size for word, size in zip(words, sizes, strict=True))

    return {name: TensorSpec(dtype=s.dtype, shape=s.shape and shape(name, s.shape)) for name, s in specs.items()}


def _narrowed(name: str, own: TensorSpec, declared: Declared) -> TensorSpec:
    if declared.dtype not in (None, own.dtype) and (own.dtype, declared.dtype) != ("int64", "int32"):
        raise ColdchainError(f"The input {name} is {own.dtype} in the model, not {declared.dtype}. Correct `inputs`.")
    if own.shape is not None:
        pairs = zip(own.shape, declared.shape, strict=False)
        if len(own.shape) != len(declared.shape) or any(has not in (UNNAMED, wanted) for has, wanted in pairs):
            has = ", ".join(str(size) or "any" for size in own.shape)
            raise ColdchainError(
                f"The input {name} has shape [{has}] in the model, which [{', '.join(map(str, declared.shape))}] "
                "does not fit. `inputs` can only fix or name the sizes that the model leaves open."
            )
    return TensorSpec(dtype=declared.dtype or own.dtype, shape=declared.shape)
