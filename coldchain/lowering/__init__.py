"""JAX programs as graphs of plain TensorFlow ops. Imports JAX, never TensorFlow."""

from coldchain.lowering.digest import fingerprint
from coldchain.lowering.entry import check, lower
from coldchain.lowering.precision import in_float32

__all__ = ["check", "fingerprint", "in_float32", "lower"]
