"""What would break a program that calls one release, if it were given another."""

import re
from collections.abc import Iterator
from itertools import combinations, islice, product

from coldchain.core.records import Signature, TensorSpec
from coldchain.releases import contents
from coldchain.releases.destinations.base import Destination
from coldchain.releases.manifest import Manifest
from coldchain.sources import sizes
from coldchain.store import blobs
from coldchain.targets.registry import FORMATS

SIZES_TRIED = 50_000


def breaks(destination: Destination, old: Manifest, new: Manifest) -> list[str]:
    """A new target, entry point, output or asset breaks nothing, and nor does another word for a dynamic dimension."""
    found = [*_of_targets(destination, old, new)]
    for entry, was in old.signatures.items():
        if entry in new.signatures:
            changes = [*_of_signature(was, new.signatures[entry])] or _of_constraints(old, new, entry)
            found += [f"In {entry}, {change}." for change in changes]
        else:
            found.append(f"The entry point `{entry}` is gone.")
    return found + [f"The asset `{path}` is gone." for path in old.assets if path not in new.assets]


def _of_targets(destination: Destination, old: Manifest, new: Manifest) -> Iterator[str]:
    for name, was in old.targets.items():
        now = new.targets.get(name)
        if now is None:
            yield f"The target `{name}` is gone."
        elif now.format != was.format:
            yield f"The target `{name}` was {was.format}, and is {now.format}."
        elif now.files != was.files and {was.mode, now.mode} & set(FORMATS[now.format].calibrated_modes):
            # Such files may take integers where the model takes floats.
            before, after = (_types_in_files(destination, each, name) for each in (old, new))
            for tensor, dtype in before.items():
                if after.get(tensor, dtype) != dtype:
                    yield f"In the target `{name}`, {tensor} was {dtype}, and is {after[tensor]}."


def _types_in_files(destination: Destination, manifest: Manifest, name: str) -> dict[str, str]:
    files = contents.retrieve(destination, manifest, name)
    if files is None:
        return {}
    with blobs.checkout(files) as folder:
        signatures = FORMATS[manifest.targets[name].format].describe(folder).signatures
    return {
        f"{side} `{tensor}` of {entry}": spec.dtype
        for entry, signature in signatures.items()
        for side, specs in (("input", signature.inputs), ("output", signature.outputs))
        for tensor, spec in specs.items()
    }


def _of_signature(old: Signature, new: Signature) -> Iterator[str]:
    for side, before, after in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        for name, was in before.items():
            if name not in after:
                yield f"{side} `{name}` is gone"
            elif (was.dtype, _fixed_sizes(was)) != (after[name].dtype, _fixed_sizes(after[name])):
                yield f"{side} `{name}` was {text_of(was)}, and is {text_of(after[name])}"
    yield from (f"input `{name}` is new" for name in new.inputs if name not in old.inputs)
    were, are = _dynamic_axes(old), _dynamic_axes(new)
    for first, second in combinations([axis for axis in were if axis in are], 2):
        if are[first] == are[second] and were[first] != were[second]:
            yield f"{first} and {second} must now have the same size"


def _of_constraints(old: Manifest, new: Manifest, entry: str) -> Iterator[str]:
    """Look for sizes that were allowed and no longer are, among small ones and those near a constraint's numbers."""
    if old.constraints is None or new.constraints is None:
        return
    were, are = _dynamic_axes(old.signatures[entry]), _dynamic_axes(new.signatures[entry])
    old_word = {are[axis]: were[axis] for axis in are}
    before = sizes.about(old.constraints, were.values())
    numbers = [int(number) for number in re.findall(r"\b\d+", " ".join([*before, *new.constraints]))]
    near = {size for number in numbers for size in (number - 1, number, number + 1, 2 * number, 3 * number)}
    pool = sorted({*range(1, 9), *near, *(2**power for power in range(4, 17))} - {-1, 0})
    for constraint in sizes.about(new.constraints, old_word):
        own = {old_word[word] for word in sizes.words(constraint)}
        tied = sorted(own.union(*(sizes.words(each) for each in before if sizes.words(each) & own)))
        for values in islice(product(pool, repeat=len(tied)), SIZES_TRIED):
            allowed = dict(zip(tied, values, strict=True))
            renamed = {word: allowed[old_word[word]] for word in sorted(sizes.words(constraint))}
            if not sizes.holds(constraint, renamed) and not sizes.broken(before, allowed):
                yield f"`{constraint}` now refuses {', '.join(f'{word} {size}' for word, size in renamed.items())}"
                break


def _fixed_sizes(tensor: TensorSpec) -> list[int | None] | None:
    return None if tensor.shape is None else [size if isinstance(size, int) else None for size in tensor.shape]


def _dynamic_axes(signature: Signature) -> dict[str, str]:
    return {
        f"axis {axis} of `{name}`": size
        for name, tensor in signature.inputs.items()
        for axis, size in enumerate(tensor.shape or ())
        if isinstance(size, str)
    }


def text_of(tensor: TensorSpec) -> str:
    return f"{tensor.dtype}[{'...' if tensor.shape is None else ', '.join(map(str, tensor.shape))}]"
