"""JAX programs as graphs of plain TensorFlow ops. Imports JAX, never TensorFlow."""

from coldchain.sources.jax.lowering.digest import fingerprint
from coldchain.sources.jax.lowering.entry import check, lines, lower
from coldchain.sources.jax.lowering.precision import in_float32

__all__ = ["check", "fingerprint", "in_float32", "lines", "lower"]
