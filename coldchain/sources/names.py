"""Flat names for nested inputs and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

NamePath = tuple[str, ...]


def flat_names(paths: Sequence[NamePath]) -> list[str]:
    """Each path joined with "_". Where two collide, the deeper one gets "_2"."""
    joined = ["_".join(path) for path in paths]
    taken, claimed = set(joined), set()
    names = list(joined)
    for index in sorted(range(len(paths)), key=lambda index: (len(paths[index]), paths[index])):
        if joined[index] in claimed:
            names[index] = next(name for n in count(2) if (name := f"{joined[index]}_{n}") not in taken)
            taken.add(names[index])
        claimed.add(joined[index])
    return names


def walk(nested: Any, path: NamePath = ()) -> Iterator[tuple[NamePath, Any]]:
    """The leaves of nested mappings, in order."""
    if isinstance(nested, Mapping):
        for key, member in nested.items():
            yield from walk(member, (*path, str(key)))
    else:
        yield path, nested


def input_paths(inputs: Mapping[str, Any]) -> dict[str, NamePath]:
    """Where each flat name stands in a config's `inputs`."""
    paths = [path for path, _ in walk(inputs)]
    return dict(zip(flat_names(paths), paths, strict=True))
