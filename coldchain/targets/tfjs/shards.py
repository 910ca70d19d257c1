"""Weights, streamed into the shard files that a manifest lists."""

import re
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from coldchain.graph import constants
from coldchain.graph.ir import Model, Value
from coldchain.quantization.weights import identity
from coldchain.store.arrays import Array

SHARD_BYTES = 4 * 2**20  # small enough for browsers to cache


@dataclass
class Group:
    """The weights that one set of entry points needs. They lie end to end, across shards."""

    stem: str
    paths: list[str] = field(default_factory=list)
    weights: list[dict[str, Any]] = field(default_factory=list)
    size: int = 0

    def append(self, folder: Path, data: memoryview) -> None:
        while data:
            if not self.size % SHARD_BYTES:
                self.paths.append(f"{self.stem}-shard{len(self.paths) + 1}.bin")
            room = SHARD_BYTES - self.size % SHARD_BYTES
            with (folder / self.paths[-1]).open("wb" if room == SHARD_BYTES else "ab") as file:
                self.size += file.write(data[:room])
            data = data[room:]


class Shards:
    """Stores equal constants once, where only the entry points that use them load them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._key = cache(identity)
        self._users: dict[str, set[str]] = defaultdict(set)
        self._names: dict[str, str] = {}
        self._groups: dict[frozenset[str], Group] = {}

    def survey(self, model: Model) -> None:
        """Learn which entry points use which constants, before those are stored."""
        for entry, root in model.entries.items():
            for graph in (*root.graphs(), *([model.initializer] if model.initializer else [])):
                for value in constants.split(graph)[1]:
                    self._users[self._key(value)].add(entry)

    def name(self, value: Value) -> str:
        """A constant's name in the manifest. It is stored exactly, unless `store` has had it."""
        if self._key(value) not in self._names:
            self.store(value, constants.evaluate(value))
        return self._names[self._key(value)]

    def store(self, value: Value, array: Array, quantization: dict[str, Any] | None = None) -> None:
        label = re.sub(r"[^\w./]+", "_", constants.label(value), flags=re.ASCII)[-60:] if (value.size or 0) > 8 else ""
        name = self._names[self._key(value)] = f"weights/{len(self._names)}" + (label and f"/{label}")
        users = frozenset(self._users[self._key(value)])
        group = self._groups.setdefault(users, Group(f"group{len(self._groups) + 1}"))
        spec = {"name": name, "shape": list(array.shape), "dtype": value.dtype}
        group.weights.append(spec | {"quantization": quantization} if quantization else spec)
        group.append(self._folder, _encoded(array))

    def manifest(self, entry: str) -> list[dict[str, Any]]:
        groups = (group for users, group in self._groups.items() if entry in users)
        return [{"paths": group.paths, "weights": group.weights} for group in groups]


def _encoded(array: Array) -> memoryview:
    if array.dtype == object:
        return memoryview(b"".join(struct.pack("<I", len(text)) + text for text in array.flat))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
