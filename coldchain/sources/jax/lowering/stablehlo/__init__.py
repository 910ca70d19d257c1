"""Read a StableHLO module, as `jax.export` and `jax2tf` write one, back into a JAX program."""

from coldchain.sources.jax.lowering.stablehlo.interpreting import NeedsConstraintError, of_export, parameters, to_jaxpr

__all__ = ["NeedsConstraintError", "of_export", "parameters", "to_jaxpr"]
