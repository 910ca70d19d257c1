"""Weights and inputs that are random, but the same in every run."""

import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from benchmarks.stock.models import Array


def variables(module: nn.Module, *inputs: Array, seed: int = 0) -> Any:
    """Flax's own zeros and ones would let a converter drop the biases and scales, so every tensor gets noise."""
    rng = np.random.default_rng(seed)

    def draw(layer: str, name: str, shape: tuple[int, ...]) -> Array:
        tensor = rng.standard_normal(shape, dtype=np.float32)
        if name == "kernel":
            has_heads = layer in ("query", "key", "value") or layer.startswith("DenseGeneral")
            tensor /= math.sqrt(shape[0] if has_heads else math.prod(shape[:-1]))
            return tensor
        return tensor / 20 + (name in ("scale", "var"))

    shapes = flatten_dict(jax.eval_shape(module.init, jax.random.key(0), *inputs))
    return unflatten_dict({path: draw(path[-2], path[-1], leaf.shape) for path, leaf in shapes.items()})


def images(count: int, shape: tuple[int, ...], seed: int) -> Array:
    """Noise that varies in brightness and tint, so that a model which ignores its input cannot pass."""
    rng = np.random.default_rng(seed)
    gain = np.resize([2.0, 0.4, 1.6, 0.6, 1.3, 0.8, 1.0], (count, 1, 1, 1))
    tint = rng.uniform(-1, 1, (count, 1, 1, shape[-1]))
    return np.asarray(gain * (rng.standard_normal((count, *shape)) + tint), np.float32)


def tokens(count: int, length: int, vocabulary: int, seed: int) -> Array:
    """The last quarter of each row is padding."""
    rows = np.random.default_rng(seed).integers(1, vocabulary, (count, length), dtype=np.int32)
    rows[:, length - length // 4 :] = 0
    return rows
