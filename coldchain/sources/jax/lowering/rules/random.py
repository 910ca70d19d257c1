"""Random numbers from a key that is only known at run time. Those from a fixed key are precomputed."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.base import Array, Shape, arange, formula, in_jax
from coldchain.sources.jax.lowering.rules.integers import floor_div, floor_mod

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY = 0x1BD11BDA


def _wrap(site: Site, words: Value, **_: Any) -> tuple[Value, ...]:
    count = words.shape[-1] or 0
    return tuple(ops.gather(words, ops.scalar(index), words.rank - 1) for index in range(count))


def _unwrap(site: Site, key: tuple[Value, ...]) -> Value:
    shape = site.sizes([*site.operands[0].shape, 1])
    return ops.concat([ops.reshape(word, shape) for word in key], len(shape) - 1)


def _threefry(*words: Array) -> list[Array]:
    """Salmon and others, "Parallel random numbers: as easy as 1, 2, 3"."""
    first, second, x, y = (word.astype(np.int32) for word in words)
    keys = [first, second, first ^ second ^ PARITY]
    x, y = jnp.broadcast_arrays(x + first, y + second)
    for group in range(1, 6):
        for distance in ROTATIONS[(group - 1) % 2]:
            x += y
            y = x ^ (y * (1 << distance) + floor_mod(floor_div(y, 1 << 32 - distance), 1 << distance))
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return [x.astype(np.uint32), y.astype(np.uint32)]


def _counters(*, shape: Shape, **_: Any) -> list[Array]:
    """The upper and lower words of each element's position."""
    return [jnp.zeros(shape, np.uint32), arange(math.prod(shape)).astype(np.uint32).reshape(shape)]


def _on_words(function: Callable[..., Any], gives_keys: bool = False) -> Rule:
    def apply(keys: Array, *, out_sharding: Any = None, **params: Any) -> Any:
        result = function(compat.key_implementation(keys.dtype), jax.random.key_data(keys), keys.ndim, **params)
        return _keys(result, keys) if gives_keys else result

    return in_jax(apply)


def _keys(words: Array, like: Array) -> Array:
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(like))


def _fold_in(keys: Array, data: Array) -> Array:
    implementation = compat.key_implementation(keys.dtype)
    return _keys(compat.random_fold_in(implementation, jax.random.key_data(keys), data, keys.shape), keys)


def _seed(seeds: Array, *, impl: Any) -> Array:
    return jax.random.wrap_key_data(compat.random_seed(seeds, impl=impl), impl=impl.name)


def _gamma(keys: Array, a: Array, *, log_space: bool, **_: Any) -> Array:
    return compat.random_gamma(keys, a, log_space=log_space, use_vmap=True)


RULES: dict[str, Rule] = {"iota_2x32_shape": in_jax(_counters), "threefry2x32": formula(_threefry)}

KEY: dict[str, Rule] = {
    "random_bits": _on_words(compat.random_bits),
    "random_fold_in": formula(_fold_in),
    "random_gamma": in_jax(_gamma),
    "random_seed": in_jax(_seed),
    "random_split": _on_words(compat.random_split, gives_keys=True),
    "random_unwrap": _unwrap,
    "random_wrap": _wrap,
    "raw_bits": _on_words(compat.raw_bits),
}
