"""Random JAX programs. A seed gives the same program, and the same inputs, on every machine.

Steps that round are followed only by steps that do not magnify a rounding error, so any difference from JAX beyond
a small tolerance is a fault.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = Any
Function = Callable[..., Array]
Step = Callable[[Random, Array], Array]

STEPS = 7
WIDTH = 4


def _axis(random: Random, x: Array) -> int:
    return random.randrange(x.ndim)


def _weights(random: Random, *shape: int) -> Array:
    return np.array([random.gauss(0, 0.5) for _ in range(math.prod(shape))], np.float32).reshape(shape)


def _sliced(random: Random, x: Array) -> Array:
    part = random.choice([slice(None, None, 2), slice(None, None, -1), slice(-1, None), slice(None, 1)])
    return x[(slice(None),) * _axis(random, x) + (part,)]


def _padded(random: Random, x: Array) -> Array:
    axis = _axis(random, x)
    edges = [(random.randrange(3), random.randrange(3)) if at == axis else (0, 0) for at in range(x.ndim)]
    return jnp.pad(x, edges, random.choice(["constant", "edge"]))


def _taken(random: Random, x: Array) -> Array:
    indices = np.array([random.randrange(-3, 9) for _ in range(3)], np.int32)
    return jnp.take(x, indices, _axis(random, x), mode=random.choice(["clip", "fill"]), fill_value=0)


def _updated(random: Random, x: Array) -> Array:
    place = x.at[np.array([0, random.randrange(4), 0], np.int32)]
    return random.choice([place.max, place.min])(jnp.flip(x[:1], -1), mode="drop")


def _max_pooled(random: Random, x: Array) -> Array:
    axis, lowest = _axis(random, x), -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    taps, strides = ([random.randrange(1, 4) if at == axis else 1 for at in range(x.ndim)] for _ in range(2))
    return lax.reduce_window(x, np.array(lowest, x.dtype), lax.max, taps, strides, "SAME")


def _scanned(random: Random, x: Array) -> Array:
    def step(carry: Array, row: Array) -> tuple[Array, Array]:
        return jnp.maximum(carry, row), jnp.minimum(carry, row)

    return lax.scan(step, x[0], x, reverse=random.random() < 0.5)[1]


def _branched(random: Random, x: Array) -> Array:
    return lax.cond(x.ravel()[0] > 0, lambda: jnp.flip(x, 0), lambda: -x)


def _top(random: Random, x: Array) -> Array:
    return lax.top_k(jnp.concatenate([x, x], -1), 2)[0]


MOVING: list[Step] = [
    *(_sliced, _padded, _taken, _updated, _max_pooled, _scanned, _branched, _top),
    lambda random, x: x.transpose(random.sample(range(x.ndim), x.ndim)),
    lambda random, x: x.reshape(math.prod(x.shape[:2]), *x.shape[2:]),
    lambda random, x: jnp.stack([x, -x], _axis(random, x)) if x.ndim < 5 else x,
    lambda random, x: jnp.concatenate([x, jnp.flip(x)], _axis(random, x)),
    lambda random, x: jnp.roll(x, random.randrange(-3, 4), _axis(random, x)),
    lambda random, x: jnp.sort(x, _axis(random, x)),
    lambda random, x: random.choice([jnp.max, jnp.min])(x, _axis(random, x), keepdims=x.ndim == 1),
    lambda random, x: lax.cummax(x, _axis(random, x)),
    lambda random, x: jnp.maximum(x, jnp.flip(x, _axis(random, x))),
    lambda random, x: jnp.tril(x) if x.ndim > 1 else x,
    lambda random, x: jnp.clip(x, 0, random.choice([1, 6, 100])),
]


def _number(random: Random, x: Array) -> Array:
    largest = min(np.iinfo(x.dtype).max, random.choice([9, 1000, 2**31 - 1, 2**63 - 1]))
    return np.array(random.randint(1, largest) * random.choice([1, 1, -1]), np.int64).astype(x.dtype)


def _arithmetic(random: Random, x: Array) -> Array:
    choices = [jnp.add, jnp.subtract, jnp.multiply, jnp.floor_divide, jnp.remainder, lax.div, lax.rem]
    function: Function = random.choice([*choices, jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor])
    return function(x, random.choice([_number(random, x), jnp.flip(x, _axis(random, x))]))


def _shifted(random: Random, x: Array) -> Array:
    shift = random.choice([lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical])
    return shift(x, random.choice([np.array(random.randrange(66), x.dtype), jnp.flip(x) % 70]))


def _recast(random: Random, x: Array) -> Array:
    return x.astype(random.choice(["int8", "uint8", "int16", "uint16", "int32", "uint32"])).astype(x.dtype)


def _looked_up(random: Random, x: Array) -> Array:
    table = np.array([_number(random, x) for _ in range(7)])
    return jnp.take(table, x, mode=random.choice(["clip", "wrap"]))


def _bucketed(random: Random, x: Array) -> Array:
    edges = np.sort([_number(random, x) for _ in range(5)])
    return jnp.searchsorted(edges, x, random.choice(["left", "right"])).astype(x.dtype)


def _position(random: Random, x: Array) -> Array:
    function: Function = random.choice([jnp.argmax, jnp.argmin])
    return function(x, _axis(random, x), keepdims=True).astype(x.dtype)


ON_INTEGERS: list[Step] = [
    *[_arithmetic] * 8,
    *(_shifted, _shifted, _recast, _looked_up, _bucketed, _position),
    lambda random, x: random.choice([jnp.abs, jnp.sign, jnp.invert, lax.clz, lax.population_count])(x),
    lambda random, x: x.sum(_axis(random, x), x.dtype, keepdims=True),
    lambda random, x: x.cumsum(_axis(random, x), x.dtype),
    lambda random, x: jnp.argsort(x, _axis(random, x)).astype(x.dtype),
    lambda random, x: jnp.zeros_like(x).at[np.array([0, 0, 1], np.int32)].add(x[:1], mode="drop"),
    lambda random, x: lax.dot_general(x, x, (([x.ndim - 1],) * 2, (list(range(x.ndim - 1)),) * 2))[..., None],
]

EXACT_ON_FLOATS: list[Step] = [
    _position,
    lambda random, x: random.choice([jnp.floor, jnp.ceil, jnp.round, jnp.trunc, jnp.sign, jnp.abs, jax.nn.relu])(x),
    lambda random, x: x * random.choice([0.25, -2.0]),
    lambda random, x: jnp.where(x > jnp.flip(x), x, random.choice([0.0, -1.5])),
    lambda random, x: x.astype(random.choice(["int32", "int8", "uint8"])).astype(x.dtype),
    lambda random, x: jnp.fmod(x, random.choice([1.0, 2.5, -7.0])),
]

# Each takes exact numbers of any size to numbers of about 1.
SQUASHING: list[Function] = [
    *(jnp.sin, jnp.cos, jnp.tanh, jnp.arctan, jnp.arcsinh, jax.nn.sigmoid, jax.nn.soft_sign, jax.nn.relu6, lax.erf),
    *(jax.nn.softmax, jax.nn.hard_sigmoid, lambda x: jnp.log1p(abs(x)), lambda x: jnp.exp(-abs(x))),
]


def _dense(random: Random, x: Array) -> Array:
    axis, rows = random.choice([x.ndim - 1, _axis(random, x)]), _weights(random, 8, 3)
    count = x.shape[axis]
    weights = np.resize(rows, (count, 3)) if isinstance(count, int) else jnp.take(rows, jnp.arange(count) % 8, 0)
    return jnp.tensordot(x, weights, (axis, 0)) + _weights(random, 3)


def _convolved(random: Random, x: Array) -> Array:
    image = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:], 1) if x.ndim > 1 else x.reshape(1, 1, x.size, 1)
    kernel = _weights(random, random.randrange(1, 4), random.randrange(1, 4), 1, 2)
    strides, numbers = (1, random.randrange(1, 3)), ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(image, kernel, strides, "SAME", dimension_numbers=numbers)


def _attended(random: Random, x: Array) -> Array:
    rows = jnp.tanh(x if x.ndim > 1 else x[None])
    return jax.nn.softmax(rows @ rows.mT / rows.shape[-1]) @ rows


SMOOTH: list[Step] = [
    *(_dense, _dense, _convolved, _attended, _sliced, _padded, _max_pooled),
    lambda random, x: random.choice([jax.nn.gelu, jax.nn.silu, jax.nn.elu, jax.nn.softplus, jax.nn.relu, jnp.sin])(x),
    lambda random, x: random.choice([jnp.mean, jnp.var, jax.nn.logsumexp])(x, _axis(random, x), keepdims=True),
    lambda random, x: random.choice([jax.nn.softmax, jax.nn.log_softmax])(x, _axis(random, x)),
    lambda random, x: jax.nn.standardize(x, _axis(random, x), epsilon=1.0, algorithm="stable"),
    lambda random, x: x.cumsum(_axis(random, x)),
    lambda random, x: x * _weights(random, 1) + _weights(random, 1),
    lambda random, x: x.transpose(random.sample(range(x.ndim), x.ndim)),
]


@dataclass
class Program:
    """A function of one array, [batch, length, 4]. Its results are the array after some of its steps."""

    seed: int
    dtype: str = field(init=False)
    dynamic: bool = field(init=False)

    def __post_init__(self) -> None:
        random = Random(self.seed)
        self.dtype = random.choice(["float32"] * 4 + ["int32"] * 2 + ["int64"] * 2)
        self.dynamic = random.random() < 0.6

    def __call__(self, x: Array) -> list[Array]:
        random = Random(f"steps {self.seed}")
        floats = self.dtype == "float32"
        for _ in range(random.randrange(3) if floats else STEPS // 2):
            x = random.choice(random.choice([MOVING, EXACT_ON_FLOATS if floats else ON_INTEGERS]))(random, x)
        exact = x
        x = random.choice(SQUASHING)(x) if floats else x
        for _ in range(STEPS // 2):
            x = random.choice(SMOOTH if floats else random.choice([MOVING, ON_INTEGERS]))(random, x)
        return [exact, x.astype(self.dtype)]

    def inputs(self) -> list[Array]:
        """Ordinary numbers, then ties and extremes. With dynamic sizes, each is of another size."""
        random = np.random.default_rng(self.seed)
        sizes = [(2, 5), (1, 1), (3, int(random.integers(6, 40)))] if self.dynamic else [(2, 5)] * 3
        return [self._drawn(random, (*size, WIDTH), extreme=at > 0) for at, size in enumerate(sizes)]

    def _drawn(self, random: np.random.Generator, shape: tuple[int, ...], extreme: bool) -> Array:
        if not extreme:
            return (random.standard_normal(shape) * 3).astype(self.dtype)
        if self.dtype == "float32":
            numbers = random.standard_normal(shape) * 10.0 ** random.integers(-12, 13, shape)
            special = [0, 1, -1, 0.5, 2.5, -3.5, 2**24, 2**31]
        else:
            limits = np.iinfo(self.dtype)
            numbers = random.integers(limits.min, limits.max, shape) >> random.integers(0, limits.bits, shape)
            special = [0, 1, -1, limits.min, limits.max, limits.min + 1, 2**24 + 1]
        return np.where(random.random(shape) < 0.3, random.choice(special, shape), numbers).astype(self.dtype)
