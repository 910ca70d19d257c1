"""A checkpoint is a tree of dicts, lists and plain values whose arrays are `Tensor`s, read only on demand."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from coldchain.core.errors import ColdchainError
from coldchain.store.arrays import Array, dtype_named

PIECE = 2**18  # stays in the processor's cache while it is hashed and written

Tree = Any
TreePath = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str  # its path in the checkpoint, joined with "/"
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Array] = field(repr=False)
    key_kind: str | None = None  # the generator, if these are the bits of typed random keys
    pieces: Callable[[], Iterator[bytes]] | None = field(default=None, repr=False)  # its bytes, if they lie ready

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize


def in_file(file: Path, name: str, dtype: str, shape: Sequence[int], spans: Sequence[tuple[int, int]]) -> Tensor:
    """A tensor whose raw bytes lie in a file, at one or more (offset, size)."""

    def pieces() -> Iterator[bytes]:
        with file.open("rb") as stream:
            for offset, size in spans:
                stream.seek(offset)
                for left in range(size, 0, -PIECE):
                    if len(piece := stream.read(min(left, PIECE))) != min(left, PIECE):
                        raise damaged(file, f"it ends within {name}")
                    yield piece

    def read() -> Array:
        data = bytearray()
        for piece in pieces():
            data += piece
        return np.frombuffer(data, dtype).reshape(shape)

    tensor = Tensor(name, dtype_named(dtype).name, tuple(shape), read, pieces=pieces)
    if sum(size for _, size in spans) != tensor.nbytes:
        raise damaged(file, f"the bytes of {name} do not match its shape")
    return tensor


def damaged(file: Path, reason: object) -> ColdchainError:
    return ColdchainError(f"The checkpoint {file.name} is truncated or damaged: {reason}. Save or copy it again.")


def pickle_refused(what: str) -> ColdchainError:
    return ColdchainError(
        f"{what} is a pickle, which can run any code when it is loaded, so coldchain does not read it. Load it once "
        "where you trust it, and save it again as msgpack, safetensors or Orbax, for example: "
        "Path('weights.msgpack').write_bytes(flax.serialization.to_bytes(variables))"
    )


def leaves(tree: Tree, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Every tensor and plain value, in the order saved."""
    if isinstance(tree, dict | list | tuple):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(child, (*path, str(key)))
    else:
        yield path, tree


def tensors_of(tree: Tree) -> list[Tensor]:
    return list(dict.fromkeys(leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor)))


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Unlike `jax.tree.map`, this keeps the order of a dict."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map_leaves(function, child) for child in tree)
    return function(tree)


def nest(items: Iterable[tuple[Sequence[Any], Any]]) -> dict[Any, Any]:
    """Nested dicts from (path, leaf) pairs."""
    root: dict[Any, Any] = {}
    for path, leaf in items:
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or path[-1] in node:
            name = "/".join(map(str, path))
            raise ColdchainError(f"The checkpoint's key {name} clashes with another of its keys. Rename one of them.")
        node[path[-1]] = leaf
    return root
