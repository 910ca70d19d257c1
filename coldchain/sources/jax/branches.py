"""Python branches on dynamic sizes.

JAX raises when it cannot decide `<`. But it answers `==` with False, `if size:` with True, and finds no size in a set
or a dict, so the trace silently lacks a path. Each such answer is noted as a doubt. The model is then run at sizes
where the answer is wrong, and has to give there what the trace gives.
"""

import dis
import linecache
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from types import FrameType
from typing import Any
from unittest import mock

import jax

from coldchain.sources import user_code
from coldchain.sources.jax.lowering import compat

# Their comparisons choose between ways to the same answer, or raise.
TRUSTED = ("jax", "jaxlib", "flax", "coldchain")
# These compare on behalf of whoever called them.
TRANSPARENT = ("numpy", *sys.stdlib_module_names)
ORDERINGS = {"__lt__": "<", "__le__": "<=", "__gt__": ">", "__ge__": ">="}
OPPOSITES = {"==": "!=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


@dataclass(frozen=True)
class Doubt:
    """The trace took `left relation right` to be false."""

    left: str
    relation: str
    right: str
    proved: bool = False  # by JAX, which knows no size below 1

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    @property
    def opposite(self) -> str:
        return re.sub(r"^(mod\(\w+, 2\)) != 1$", r"\1 == 0", f"{self.left} {OPPOSITES[self.relation]} {self.right}")


@contextmanager
def noting_doubts(size_of: Mapping[str, Any], doubts: dict[Doubt, str]) -> Iterator[None]:
    """Add each doubt that arises, with the lines that raised it."""
    symbol: Any = next((type(size) for size in size_of.values() if jax.export.is_symbolic_dim(size)), None)
    if symbol is None:
        yield
        return
    hashed: dict[str, Any] = {}

    def note(size: Any, relation: str, other: Any, frame: FrameType, proved: bool = False) -> None:
        doubts.setdefault(Doubt(str(size), relation, str(other), proved), _place(frame))

    def equal(frame: FrameType, size: Any, other: Any) -> None:
        if isinstance(other, Real) and float(other).is_integer():
            other = int(float(other))
        elif not isinstance(other, symbol) or other.scope is not size.scope:
            return
        if jax.export.is_symbolic_dim(gap := size - other):
            low, high = compat.bounds(gap)
            note(size, "==", other, frame, proved=not low <= 0 <= high)

    def looked_up(frame: FrameType, size: Any) -> None:
        for other in (*_keys_in_sight(frame), *hashed.values()):
            equal(frame, size, other)
        hashed[str(size)] = size

    def watched(original: Callable[..., Any], watch: Callable[..., None]) -> Callable[..., Any]:
        def method(*operands: Any) -> Any:
            if frame := _asker(sys._getframe(1)):
                watch(frame, *operands)
            return original(*operands)

        return method

    def ordered(name: str) -> Callable[..., None]:
        relation = ORDERINGS[name]

        def watch(frame: FrameType, size: Any, other: Any) -> None:
            if isinstance(other, int | symbol):
                try:
                    holds = getattr(operator, name)(size, other)
                except jax.errors.InconclusiveDimensionOperation:  # the model's code may catch this
                    note(size, relation, other, frame)
                    note(size, OPPOSITES[relation], other, frame)
                else:
                    note(size, OPPOSITES[relation] if holds else relation, other, frame, proved=True)

        return watch

    methods: dict[str, Any] = {
        "__eq__": watched(symbol.__eq__, equal),
        "__ne__": watched(symbol.__ne__, equal),
        "__bool__": watched(lambda size: True, lambda frame, size: equal(frame, size, 0)),
        "__hash__": watched(symbol.__hash__, looked_up),
        **{name: watched(getattr(symbol, name), ordered(name)) for name in ORDERINGS},
    }
    with mock.patch.multiple(symbol, create=True, **methods):
        yield


def _asker(frame: FrameType | None) -> FrameType | None:
    while frame:
        file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        if not user_code.is_library(file):
            return frame
        if package in TRUSTED:
            return None
        if package not in TRANSPARENT and not file.startswith("<"):
            return frame
        frame = frame.f_back
    return None


def _place(frame: FrameType) -> str:
    """The line, after the user's own line if it lies in a library."""
    own: FrameType | None = frame
    while own and user_code.is_library(own.f_code.co_filename):
        own = own.f_back
    lines = ((each.f_code, each.f_lineno) for each in dict.fromkeys((own or frame, frame)))
    return "\n".join(
        f"  {code.co_filename}:{line} in {code.co_name}\n    {linecache.getline(code.co_filename, line).strip()}"
        for code, line in lines
    )


def _keys_in_sight(frame: FrameType) -> Iterator[int]:
    """A hash does not say what it is looked up in. These are the keys of all sets and dicts that the code names."""
    code = frame.f_code
    seen = [*code.co_consts, *frame.f_locals.values(), *(frame.f_globals.get(name) for name in code.co_names)]
    for _ in range(2):  # as deep as self.config.sizes
        seen += [fields[name] for fields in map(_fields, seen) for name in code.co_names if name in fields]
    builds = any(step.opname.startswith("BUILD_") and "SLICE" not in step.opname for step in _on_this_line(frame))
    makes_its_own = builds or {"set", "frozenset", "dict"} & set(code.co_names)
    for item in seen:
        if isinstance(item, Set | Mapping):
            yield from _integers(item)
        elif makes_its_own:
            yield from _integers([item])


def _on_this_line(frame: FrameType) -> Iterator[dis.Instruction]:
    steps = dis.get_instructions(frame.f_code)
    return (step for step in steps if step.positions and step.positions.lineno == frame.f_lineno)


def _fields(item: Any) -> dict[str, Any]:
    with suppress(TypeError):
        return {**vars(type(item)), **vars(item)}
    return {}


def _integers(items: Iterable[Any]) -> Iterator[int]:
    for item in items:
        if isinstance(item, tuple | list):
            yield from _integers(item)
        elif hasattr(type(item), "__index__") and isinstance(item, Real):
            yield int(float(item))
