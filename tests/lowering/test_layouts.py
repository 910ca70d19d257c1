"""Seeded programs that move, repeat, slice and multiply, at fixed and at dynamic sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from lowering.comparing import Dynamic, Suite


def step(rng, x):
    axis, shape = int(rng.integers(x.ndim)), list(x.shape)
    size = shape[axis] if isinstance(shape[axis], int) else 0
    small = np.prod([length if isinstance(length, int) else 3 for length in shape]) < 500
    sparse = [length if isinstance(length, int) and rng.random() < 0.5 else 1 for length in shape]
    match rng.integers(13):
        case 0 | 1 | 2:
            return x.transpose(rng.permutation(x.ndim))
        case 3 | 4 if size and x.ndim < 6:
            first = int(rng.choice([factor for factor in range(1, size + 1) if not size % factor]))
            return x.reshape(*shape[:axis], first, size // first, *shape[axis + 1 :])
        case 5 if axis and x.ndim > 2:
            return lax.collapse(x, axis - 1, axis + 1)
        case 6:
            return jax.nn.softmax(x, rng.choice([axis, -1])) * 4
        case 7:
            return jnp.where(rng.random(sparse) < 0.8, x, -1.0) + rng.random(sparse, np.float32)
        case 8 if size > 1:
            start = int(rng.integers(size))
            return lax.slice_in_dim(x, start, rng.choice([start + 1, size]), int(rng.integers(1, 3)), axis)
        case 9 if size and small:
            return jnp.repeat(x, 2, axis) if rng.random() < 0.5 else jnp.concatenate([x, -x], axis)
        case 10 if small and axis < x.ndim - 2 and size:
            tiles = [2 if at == axis else 1 for at in range(x.ndim)]
            copies = jnp.repeat(x, 2, axis) if rng.random() < 0.5 else jnp.tile(x, tiles)
            other = jnp.concatenate([x, jnp.tanh(x)], axis)
            return jnp.tanh([copies @ other.mT, other @ copies.mT, other.mT @ copies][rng.integers(3)] / 8)
        case 11 if small and x.ndim > 2:
            labels = "abcdef"[: x.ndim]
            other = "".join(label for label in rng.permutation(list(labels)))
            y = jnp.tanh(x).transpose([labels.index(label) for label in other])
            result = "".join(rng.permutation([*labels[1:], "z"]))
            return jnp.tanh(jnp.einsum(f"{labels},{other.replace(labels[-1], 'z')}->{result}", x, y) / 8)
        case 12 if x.ndim > 3:
            return x + x.mean([*range(1, x.ndim - 2), x.ndim - 1], keepdims=True)
    return x * 0.75


SHAPES = ["2, 4, 6", "1, 4, 2, 6", "b, 4, 6", "b, 4, t, 2"]


def program(seed):
    def steps(x):
        rng = np.random.default_rng(seed)
        for _ in range(10):
            x = step(rng, x)
        return x

    def run(x):
        """The steps depend on which sizes are dynamic, so JAX's own answer comes from a trace with the same ones."""
        symbolic = jax.export.symbolic_shape(SHAPES[seed % 4])
        if list(map(str, x.shape)) == list(map(str, symbolic)):
            return steps(x)
        return jax.export.export(jax.jit(steps))(jax.ShapeDtypeStruct(symbolic, x.dtype)).call(x)

    return run


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(16, 160, 16))])
def test_answers_are_kept(first):
    cases = {f"p{seed}": (program(seed), Dynamic(SHAPES[seed % 4])) for seed in range(first, first + 16)}
    suite = Suite(cases, sizes=[{"b": 2, "t": 3}, {"b": 1, "t": 1}], tolerance=1e-3)
    for name in cases:
        suite.check(name, "litert")
