"""What a kind of source has to provide. Each method runs in a worker, and imports its framework there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from coldchain.config.schema import Config
from coldchain.core.records import Reference, Snapshot, Traced

if TYPE_CHECKING:
    from coldchain.graph.ir import Model


class Frontend(ABC):
    """`convert` and `reference` usually follow `trace` in one process, but must also work in a fresh one."""

    worker: Literal["jax", "keras", "tensorflow"]

    @abstractmethod
    def trace(self, config: Config, snapshot: Snapshot) -> Traced:
        """Runs every time. Refuses a checkpoint, examples or primitives that cannot work."""

    @abstractmethod
    def convert(self, config: Config, snapshot: Snapshot, traced: Traced) -> Model:
        """Plain TensorFlow ops, with small weights as `Variable`s and large ones in the store."""

    @abstractmethod
    def reference(self, config: Config, snapshot: Snapshot, traced: Traced) -> Reference:
        """Run the user's own model, never our conversion of it, on every example."""

    def lines(self, config: Config, snapshot: Snapshot, traced: Traced, steps: Sequence[str]) -> dict[str, str]:
        """The user's lines for those of these nodes' names that have any. A saved graph has only the names."""
        return {}

    def text_scopes(self, config: Config, snapshot: Snapshot) -> list[str]:
        """The parts of the model that read strings, as `source.after` names them."""
        return []

    def identity(self, snapshot: Snapshot, traced: Traced) -> object:
        """All that decides the answers of the user's own model. A digest of our conversion would hide its losses."""
        return self.worker, snapshot.fingerprint, traced.digest
