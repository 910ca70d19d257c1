"""A config as a tree in which each value remembers where it was written.

Scalars from YAML stay text: the option's type decides what `007`, `no` or `1e-3` means.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

Keys = tuple[str | int, ...]

KEYWORD_ARGUMENTS = ("args", "call_args")  # these go to the user's code, so no option's type applies to them


@dataclass(frozen=True)
class Place:
    folder: Path  # what a relative path written here starts from
    label: str = ""  # a file or a --set option; empty for a Python mapping
    line: int | None = None

    def __str__(self) -> str:
        return self.label if self.line is None else f"{self.label}:{self.line}"


@dataclass(frozen=True)
class Problem:
    place: Place
    keys: Keys
    text: str
    lacks: Keys | None = None  # the key whose absence is the problem
    meant: Keys | None = None  # the key that a misspelt one resembles


@dataclass(frozen=True)
class Argument:
    """A Python object for the user's code, which must get it as it is."""

    value: object


@dataclass(frozen=True)
class Node:
    value: Any  # a dict or a list of nodes, or a scalar
    place: Place
    written: str | None = None  # a scalar before `${ENV}` and paths were filled in, and so safe to show
    bare: bool = False  # a scalar without quotes
    anchored: bool = False

    def __getitem__(self, key: str | int) -> Node:
        """The child, or else a null in this node's place."""
        if isinstance(self.value, list) and isinstance(key, int) and key < len(self.value):
            child: Node = self.value[key]
            return child
        return self.mapping.get(str(key), Node(None, self.place))

    @property
    def mapping(self) -> dict[str, Node]:
        return self.value if isinstance(self.value, dict) else {}

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def given(self) -> bool:
        return bool(self.value) if isinstance(self.value, dict | list) else self.value is not None

    def at(self, keys: Sequence[str | int]) -> Node:
        return self[keys[0]].at(keys[1:]) if keys else self

    def walk(self, keys: Keys = ()) -> Iterator[tuple[Keys, Node]]:
        yield keys, self
        children = enumerate(self.value) if isinstance(self.value, list) else self.mapping.items()
        for key, child in children:
            yield from child.walk((*keys, key))

    def with_scalars(self, change: Callable[[Keys, Node], Any], keys: Keys = ()) -> Node:
        """A copy in which each scalar has the value that `change` gives it."""
        value: Any
        if isinstance(self.value, dict):
            value = {key: child.with_scalars(change, (*keys, key)) for key, child in self.value.items()}
        elif isinstance(self.value, list):
            value = [child.with_scalars(change, (*keys, index)) for index, child in enumerate(self.value)]
        else:
            value = change(keys, self)
        return replace(self, value=value)

    def plain(self) -> Any:
        if isinstance(self.value, Argument):
            return self.value.value
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value


def in_keyword_arguments(keys: Sequence[str | int]) -> bool:
    owner = 1 if keys and keys[0] == "source" else 2 if keys and keys[0] == "entry_points" else len(keys)
    return len(keys) > owner + 1 and keys[owner] in KEYWORD_ARGUMENTS


def from_python(value: object, place: Place, keys: Keys = ()) -> Node:
    if in_keyword_arguments(keys):
        return Node(Argument(value), place)
    if isinstance(value, Mapping):
        return Node({str(key): from_python(item, place, (*keys, key)) for key, item in value.items()}, place)
    if isinstance(value, list | tuple):
        return Node([from_python(item, place, (*keys, index)) for index, item in enumerate(value)], place)
    return Node(os.fspath(value) if isinstance(value, os.PathLike) else value, place)
