"""The architectures. `models.py:NAME` is the function `f(variables, x)` of each name in `ARCHITECTURES`.

The official TF.js route imports this file too, so it must also run on JAX 0.4.30.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp


class ConvNet(nn.Module):
    widths: tuple[int, ...] = (32, 64)
    hidden: int = 128

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            x = nn.relu(nn.Conv(width, kernel_size=(3, 3))(x))
            x = nn.avg_pool(x, window_shape=(2, 2), strides=(2, 2))
        x = nn.Dense(self.hidden)(x.reshape(len(x), -1))
        return nn.Dense(10)(nn.relu(x))


class NormalizedConv(nn.Module):
    width: int
    size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = nn.Conv(self.width, (self.size, self.size), self.stride, padding=self.size // 2, use_bias=False)
        return nn.BatchNorm(use_running_average=True)(conv(x))


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = nn.relu(NormalizedConv(self.width)(x))
        y = nn.relu(NormalizedConv(self.width, size=3, stride=self.stride)(y))
        y = NormalizedConv(4 * self.width)(y)
        if x.shape != y.shape:
            x = NormalizedConv(4 * self.width, stride=self.stride)(x)
        return nn.relu(x + y)


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(NormalizedConv(64, size=7, stride=2)(x))
        x = nn.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for width, depth, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
            x = Bottleneck(width, stride)(x)
            for _ in range(depth - 1):
                x = Bottleneck(width, stride=1)(x)
        return nn.Dense(1000)(jnp.mean(x, axis=(1, 2)))


class EncoderLayer(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        width = x.shape[-1]
        attended = nn.MultiHeadDotProductAttention(num_heads=self.heads)(x, mask=mask)
        x = nn.LayerNorm()(x + attended)
        expanded = nn.Dense(4 * width)(x)
        return nn.LayerNorm()(x + nn.Dense(width)(nn.gelu(expanded, approximate=False)))


class Encoder(nn.Module):
    """BERT's shape, with mean pooling. No token attends to token 0, which is padding."""

    layers: int
    width: int
    heads: int
    vocabulary: int = 30522

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words = nn.Embed(self.vocabulary, self.width)(tokens)
        positions = nn.Embed(512, self.width)(jnp.arange(tokens.shape[-1]))
        mask = nn.make_attention_mask(jnp.ones_like(tokens), tokens > 0)
        x = nn.LayerNorm()(words + positions)
        for _ in range(self.layers):
            x = EncoderLayer(self.heads)(x, mask)
        return jnp.mean(x, axis=1)


class Unrolled(nn.Module):
    """A large graph with few weights."""

    layers: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layers):
            x += jnp.tanh(nn.Dense(x.shape[-1])(x)) / 8
        return x


class Architecture(NamedTuple):
    module: nn.Module
    shape: tuple[int, ...]  # of one input, without the batch axis


ARCHITECTURES = {
    "small_cnn": Architecture(ConvNet(), (28, 28, 1)),
    "resnet50": Architecture(ResNet50(), (224, 224, 3)),
    "encoder_base": Architecture(Encoder(layers=12, width=768, heads=12), (128,)),
    "encoder_3gb": Architecture(Encoder(layers=15, width=2048, heads=16), (16,)),
    "encoder_odd": Architecture(Encoder(layers=5, width=360, heads=5, vocabulary=20011), (50,)),
    "encoder_1x": Architecture(Encoder(layers=2, width=512, heads=8, vocabulary=8192), (16,)),
    "encoder_wide": Architecture(Encoder(layers=2, width=1936, heads=8, vocabulary=8192), (16,)),
    "encoder_deep": Architecture(Encoder(layers=20, width=512, heads=8, vocabulary=8192), (16,)),
    "unrolled": Architecture(Unrolled(layers=2000), (2, 2, 16)),
    **{
        f"cnn_{n}": Architecture(ConvNet((8 + n, 32 + 2 * n, 48)[: 1 + n % 3], hidden=64 + 4 * n), (28, 28, 1))
        for n in range(20)
    },
}


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in ARCHITECTURES:
        raise AttributeError(name)
    apply: Callable[..., Any] = ARCHITECTURES[name].module.apply
    return apply
