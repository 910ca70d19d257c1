"""JAX functions and Flax modules, with their checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from coldchain.config.schema import Config
from coldchain.core.records import Reference, Snapshot, Traced
from coldchain.sources.base import Frontend

if TYPE_CHECKING:
    from coldchain.graph.ir import Model


class JaxFrontend(Frontend):
    worker = "jax"

    def trace(self, config: Config, snapshot: Snapshot) -> Traced:
        from coldchain.sources.jax import session

        return session.start(config, snapshot).traced()

    def convert(self, config: Config, snapshot: Snapshot, traced: Traced) -> Model:
        from coldchain.sources.jax import session

        return session.resume(config, snapshot, traced).converted()

    def reference(self, config: Config, snapshot: Snapshot, traced: Traced) -> Reference:
        from coldchain.sources.jax import reference, session

        return reference.compute(session.resume(config, snapshot, traced), traced)

    def lines(self, config: Config, snapshot: Snapshot, traced: Traced, steps: Sequence[str]) -> dict[str, str]:
        from coldchain.sources.jax import lowering, session

        return lowering.lines(
            [each.jaxpr for each in session.resume(config, snapshot, traced).programs.values()], steps
        )

    def identity(self, snapshot: Snapshot, traced: Traced) -> object:
        return traced.digest  # of the user's own program and weights, wherever they lie
