"""Flax's msgpack files. The msgpack library would copy every array into memory, so this steps over them."""

import io
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgpack

from coldchain.sources.checkpoints.tensors import Tree, TreePath, damaged, in_file

ARRAY, COMPLEX, SCALAR, TUPLE = 1, 2, 3, 4  # extension types; the last is Orbax's
CHUNKED = "__msgpack_chunked_array__"
CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
SIZED = {
    0xC4: ("bytes", "B"),
    0xC5: ("bytes", "H"),
    0xC6: ("bytes", "I"),
    0xC7: ("extension", "B"),
    0xC8: ("extension", "H"),
    0xC9: ("extension", "I"),
    0xD9: ("text", "B"),
    0xDA: ("text", "H"),
    0xDB: ("text", "I"),
    0xDC: ("list", "H"),
    0xDD: ("list", "I"),
    0xDE: ("map", "H"),
    0xDF: ("map", "I"),
}
FIXED = {
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("text", size) for size in range(32)},
    **{0xD4 + power: ("extension", 2**power) for power in range(5)},
}


class _Stored(NamedTuple):
    shape: list[int]
    dtype: str
    span: tuple[int, int]
    is_scalar: bool


def read(file: Path) -> Tree:
    with file.open("rb") as stream:
        try:
            tree = _with_tensors(file, _Parser(stream, file.stat().st_size).value(), ())
        except (ValueError, TypeError, KeyError, RecursionError, struct.error) as error:
            raise damaged(file, error) from error
        if stream.read(1):
            raise damaged(file, "other data follows its end")
    return tree


def _with_tensors(file: Path, node: Any, path: TreePath) -> Tree:
    if isinstance(node, _Stored):
        tensor = in_file(file, "/".join(path), node.dtype, node.shape, [node.span])
        return tensor.read()[()] if node.is_scalar else tensor
    if isinstance(node, dict) and CHUNKED in node:
        shape, chunks = ([node[key][str(index)] for index in range(len(node[key]))] for key in ("shape", "chunks"))
        return in_file(file, "/".join(path), chunks[0].dtype, shape, [chunk.span for chunk in chunks])
    if isinstance(node, dict):
        return {key: _with_tensors(file, child, (*path, str(key))) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_with_tensors(file, child, (*path, str(index))) for index, child in enumerate(node))
    return node


class _Parser:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream, self.size = stream, size

    def value(self) -> Any:
        kind, found = self.head()
        match kind:
            case "map":
                return {self.value(): self.value() for _ in range(found)}
            case "list":
                return [self.value() for _ in range(found)]
            case "text":
                return self.take(found).decode()
            case "bytes":
                return self.take(found)
            case "extension":
                return self.extension(self.number("b"), found)
        return found

    def head(self) -> tuple[str, Any]:
        """The next item's kind, with its length or, for a plain value, the value."""
        tag = self.number("B")
        if tag in FIXED:
            return FIXED[tag]
        if tag in SIZED:
            return SIZED[tag][0], self.number(SIZED[tag][1])
        if tag in NUMBERS:
            return "plain", self.number(NUMBERS[tag])
        return "plain", tag if tag < 0x80 else tag - 0x100 if tag >= 0xE0 else CONSTANTS[tag]

    def extension(self, code: int, size: int) -> Any:
        if code in (ARRAY, SCALAR):
            _, shape, dtype, (_, length) = self.head(), self.value(), self.value(), self.head()
            self.require(length)
            return _Stored(shape, dtype, (self.stream.seek(length, io.SEEK_CUR) - length, length), code == SCALAR)
        if code == COMPLEX:
            return complex(*self.value())
        return tuple(self.value()) if code == TUPLE else msgpack.ExtType(code, self.take(size))

    def number(self, layout: str) -> Any:
        return struct.unpack(">" + layout, self.take(struct.calcsize(layout)))[0]

    def take(self, size: int) -> bytes:
        self.require(size)
        return self.stream.read(size)

    def require(self, size: int) -> None:
        if self.stream.tell() + size > self.size:
            raise ValueError("it ends too early")
