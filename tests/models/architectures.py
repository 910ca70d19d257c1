"""Flax models of the kinds that converters get wrong."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class ResidualBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, time):
        y = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(4)(x)))
        y += nn.Dense(self.width)(time)[:, None, None]
        y = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(4)(y)))
        return y + nn.Conv(self.width, (1, 1))(x)


class UNet(nn.Module):
    """A diffusion model's denoiser. Height and width must be multiples of 4."""

    @nn.compact
    def __call__(self, image, time):
        angles = time[:, None] * jnp.exp(-jnp.arange(8) / 2)
        time = nn.silu(nn.Dense(32)(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)))

        full = ResidualBlock(16)(nn.Conv(16, (3, 3))(image), time)
        half = ResidualBlock(32)(nn.Conv(32, (3, 3), strides=2)(full), time)
        x = nn.avg_pool(half, (2, 2), strides=(2, 2))

        pixels = nn.GroupNorm(4)(x).reshape(x.shape[0], -1, x.shape[-1])
        x += nn.MultiHeadDotProductAttention(num_heads=2)(pixels).reshape(x.shape)

        x = jax.image.resize(x, half.shape, "bilinear")
        x = ResidualBlock(32)(jnp.concatenate([x, half], axis=-1), time)
        learned = nn.ConvTranspose(16, (4, 4), strides=(2, 2))(x)
        repeated = jax.image.resize(nn.Conv(16, (1, 1))(x), full.shape, "nearest")
        x = ResidualBlock(16)(jnp.concatenate([learned + repeated, full], axis=-1), time)
        return nn.Conv(3, (3, 3))(nn.silu(nn.GroupNorm(4)(x)))


class GatedMLP(nn.Module):
    """Mixes along one axis of [batch, block, pixel, channel], and gates the input with the result."""

    axis: int

    @nn.compact
    def __call__(self, x):
        value, gate = jnp.split(nn.gelu(nn.Dense(2 * x.shape[-1])(nn.LayerNorm()(x))), 2, axis=-1)
        gate = nn.LayerNorm()(gate).swapaxes(self.axis, -1)
        gate = nn.Dense(gate.shape[-1])(gate).swapaxes(self.axis, -1)
        return x + nn.Dense(x.shape[-1])(value * (gate + 1))


def within_blocks(layer, x, rows, columns):
    """Apply a layer to an image cut into `rows` by `columns` blocks."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, rows, height // rows, columns, width // columns, channels).transpose(0, 1, 3, 2, 4, 5)
    x = layer(x.reshape(batch, rows * columns, -1, channels)).reshape(x.shape)
    return x.transpose(0, 1, 3, 2, 4, 5).reshape(batch, height, width, channels)


class MultiAxisBlock(nn.Module):
    """Half of the channels mix across a fixed grid, and half within small blocks."""

    size: int = 16

    @nn.compact
    def __call__(self, x):
        _, height, width, channels = x.shape
        far, near = jnp.split(nn.gelu(nn.Dense(2 * channels)(nn.LayerNorm()(x))), 2, axis=-1)
        far = within_blocks(GatedMLP(axis=1), far, self.size, self.size)
        near = within_blocks(GatedMLP(axis=2), near, height // self.size, width // self.size)
        x += nn.Dense(channels)(jnp.concatenate([far, near], axis=-1))

        y = nn.Conv(channels, (3, 3))(nn.leaky_relu(nn.Conv(channels, (3, 3))(nn.LayerNorm()(x)), 0.2))
        attention = nn.Dense(channels)(nn.relu(nn.Dense(channels // 4)(y.mean(axis=(1, 2), keepdims=True))))
        return x + y * jnp.broadcast_to(nn.sigmoid(attention), y.shape)


class Restorer(nn.Module):
    """An image-to-image model after MAXIM. Height and width must be multiples of 32."""

    @nn.compact
    def __call__(self, image):
        full = MultiAxisBlock()(nn.Conv(32, (3, 3))(image))
        half = MultiAxisBlock()(nn.Conv(64, (4, 4), strides=2)(full))
        return image + nn.Conv(3, (3, 3))(full + nn.ConvTranspose(32, (2, 2), strides=(2, 2))(half))


class MaskedAttention(nn.Module):
    heads: int = 4

    @nn.compact
    def __call__(self, x, hide):
        query, key, value = (nn.DenseGeneral((self.heads, x.shape[-1] // self.heads))(x) for _ in range(3))
        scores = hide(jnp.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1]))
        attended = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), value)
        x = nn.LayerNorm()(x + nn.Dense(x.shape[-1])(attended.reshape(x.shape)))
        return nn.LayerNorm()(x + nn.Dense(x.shape[-1])(nn.relu(nn.Dense(2 * x.shape[-1])(x))))


class MaskedDecoder(nn.Module):
    """Each layer masks in another way. Token 0 is padding, and is never predicted."""

    vocabulary: int = 256
    width: int = 128

    @nn.compact
    def __call__(self, tokens):
        length = tokens.shape[1]
        is_token = (tokens > 0)[:, None, None, :]
        masks = [
            lambda scores: scores + np.triu(np.full((length, length), -np.inf, np.float32), k=1),
            lambda scores: scores + (1.0 - is_token) * -1e9,
            lambda scores: jnp.where(is_token, scores, -jnp.inf),
            lambda scores: jnp.where(np.tri(length, dtype=bool) & is_token, scores, -1e9),
        ]
        x = nn.Embed(self.vocabulary, self.width)(tokens) + nn.Embed(length, self.width)(jnp.arange(length))
        x = nn.LayerNorm()(x)
        for hide in masks:
            x = MaskedAttention()(x, hide)
        return nn.Dense(self.vocabulary)(x).at[..., 0].set(-jnp.inf)
