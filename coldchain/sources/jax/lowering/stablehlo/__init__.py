"""Read a StableHLO module, as `jax.export` and `jax2tf` write one, back into a JAX program."""

from coldchain.sources.jax.lowering.stablehlo.interpreting import NeedsConstraintError, of_export, to_jaxpr
from coldchain.sources.jax.lowering.stablehlo.widening import in_float32

__all__ = ["NeedsConstraintError", "in_float32", "of_export", "to_jaxpr"]
