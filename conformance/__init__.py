"""JAX's own primitive harnesses, through every stage and into the real runtimes: `python -m conformance`."""
