"""What a SavedModel and a Keras model have in common, once opened."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from coldchain.graph.ir import Node, Shape, Value
    from coldchain.store.arrays import Array, Arrays


@dataclass(frozen=True)
class Inlined:
    outputs: dict[str, Value]
    reached: list[Node]  # every op that would run, whether or not an output needs it
    checks: list[Node]  # its assertions


@dataclass(frozen=True)
class Startup:
    """What happens when the model is loaded."""

    fills: list[Node] = field(default_factory=list)  # each fills the table that is its first operand
    assets: dict[Value, Path] = field(default_factory=dict)  # the file whose path each placeholder is given


class OpenedSource(ABC):
    ordered_inputs: ClassVar[bool] = False
    signatures: list[str]
    state: dict[str, str] = {}  # variables that it changes, which have become inputs, and the outputs that feed them

    @abstractmethod
    def inputs(self, signature: str) -> dict[str, tuple[str, Shape | None]]:
        """The type and shape of each input."""

    @abstractmethod
    def inline(self, signature: str, feeds: dict[str, Value]) -> Inlined: ...

    @abstractmethod
    def variable(self, name: str) -> tuple[str, Array]:
        """A name for people, and the value, of a variable that `inline` left in a graph."""

    @abstractmethod
    def startup(self, needed: list[Node]) -> Startup:
        """What fills the tables among these nodes."""

    @abstractmethod
    def call(self, signature: str, inputs: Arrays) -> Arrays:
        """Run the model with its own library."""

    def call_in_float32(self, signature: str, inputs: Arrays) -> Arrays | None:
        """The same for a model that computes in 16 bits, with all of it in 32, where its library can do that."""
        return None
