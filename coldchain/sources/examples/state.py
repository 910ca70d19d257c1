"""Which outputs feed which inputs, and what the state is before the first call."""

import re
from collections.abc import Collection, Mapping, Sequence
from string import digits

from coldchain.core.errors import ConfigError
from coldchain.core.records import Signature, TensorSpec
from coldchain.core.values import did_you_mean, nearest
from coldchain.sources import sizes

State = dict[str, str]


def named(written: str, names: Collection[str]) -> dict[str, str]:
    """The tensor of this name or path, or those of this group, each by the rest of its name."""
    flat = written if written in names else re.sub(r"[./]", "_", written)
    if flat in names:
        return {"": flat}
    return {name.removeprefix(flat): name for name in names if name.startswith(f"{flat}_")}


def inputs_named(written: Mapping[str, str], inputs: Collection[str]) -> list[str]:
    return [name for key in written for name in named(key, inputs).values()]


def resolved(written: Mapping[str, str], signatures: Mapping[str, Signature]) -> State:
    """The config's `state`, tensor by tensor. Refuses an output that does not fit its input."""
    inputs = {name: spec for each in signatures.values() for name, spec in each.inputs.items()}
    outputs = {name: spec for each in signatures.values() for name, spec in each.outputs.items()}
    state: State = {}
    for key, value in written.items():
        fed, feeding = named(key, inputs), named(value, outputs)
        for name, found, kind, choices in ((key, fed, "input", inputs), (value, feeding, "output", outputs)):
            if not found:
                raise ConfigError(
                    f"`state` names `{name}`, which is no {kind}.{did_you_mean(nearest(name, choices))} "
                    f"Write `state: {{INPUT: OUTPUT}}`; the {kind}s are {', '.join(choices)}."
                )
        if fed.keys() != feeding.keys():
            raise ConfigError(
                f"`state` feeds {', '.join(fed.values())} from {', '.join(feeding.values())}, which do not pair up. "
                "Name each input with its output."
            )
        state |= {fed[rest]: feeding[rest] for rest in fed}
    for name, output in state.items():
        for taken in (each.inputs[name] for each in signatures.values() if name in each.inputs):
            for given in (each.outputs[output] for each in signatures.values() if output in each.outputs):
                _require_fit(name, taken, output, given)
    return state


def grows(word: str, signature: Signature, state: State) -> bool:
    """Whether this dynamic dimension of the state can have another size on the next call."""
    for name, spec in signature.inputs.items():
        if name in state and state[name] in signature.outputs:
            pairs = zip(spec.shape or (), signature.outputs[state[name]].shape or (), strict=False)
            for axis, (before, after) in enumerate(pairs):
                if before == word != after and (axis or word in sizes.words(str(after))):
                    return True
    return False


def zeros(signature: Signature, state: State, known: sizes.Sizes, constraints: Sequence[str]) -> dict[str, TensorSpec]:
    """The first state beside inputs of the `known` sizes. One that grows starts as short as it may."""
    specs = {name: spec for name, spec in signature.inputs.items() if name in state}
    chosen = dict(known)
    for word in sizes.dimensions(specs.values()):
        if word not in chosen:
            allowed = (n for n in range(1, sizes.FARTHEST) if not sizes.broken(constraints, chosen | {word: n}))
            usual = sizes.typical(list(specs.values()), constraints)[word]
            chosen[word] = next(allowed, usual) if grows(word, signature, state) else usual
    return {name: sized(spec, chosen) for name, spec in specs.items()}


def sized(spec: TensorSpec, chosen: sizes.Sizes) -> TensorSpec:
    return TensorSpec(dtype=spec.dtype, shape=tuple(sizes.shape_at(spec, chosen)))


def _require_fit(name: str, taken: TensorSpec, output: str, given: TensorSpec) -> None:
    def text(spec: TensorSpec) -> str:
        return f"{spec.dtype} [{', '.join(map(str, spec.shape or ()))}]"

    if taken.shape is None or taken.dtype == "string":
        what = "of unknown rank. Give its shape in `inputs`" if taken.shape is None else "text. Only numbers can be"
        raise ConfigError(f"The state `{name}` is {what}.")
    shape = taken.shape if given.shape is None else given.shape
    differs = any(a != b for a, b in zip(taken.shape, shape, strict=False) if isinstance(a, int) and isinstance(b, int))
    if taken.dtype.rstrip(digits) != given.dtype.rstrip(digits) or len(shape) != len(taken.shape) or differs:
        raise ConfigError(
            f"`state` feeds the input `{name}`, {text(taken)}, from the output `{output}`, {text(given)}. "
            "Give them one type and shape; an axis that grows needs a word in `inputs`."
        )
