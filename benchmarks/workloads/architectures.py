"""DINOv2, MAXIM, and five architectures of other kinds. The five have their usual widths, and fewer blocks."""

import os
import runpy
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class Dino(nn.Module):
    """DINOv2-small."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def learned(name: str, *shape: int) -> Any:
            return self.param(name, nn.initializers.zeros, shape)

        x = nn.Conv(384, (14, 14), 14, "VALID")(x).reshape(1, -1, 384)
        x = jnp.concatenate([learned("class", 1, 1, 384), x], 1)
        x += learned("positions", *x.shape)
        for block in range(12):
            y = nn.LayerNorm(use_fast_variance=False)(x)
            q, k, v = (nn.Dense(384)(y).reshape(1, -1, 6, 64) for _ in range(3))
            x += nn.Dense(384)(jax.nn.dot_product_attention(q, k, v).reshape(x.shape)) * learned(f"first_{block}", 384)
            y = nn.gelu(nn.Dense(1536)(nn.LayerNorm(use_fast_variance=False)(x)), approximate=False)
            x += nn.Dense(384)(y) * learned(f"second_{block}", 384)
        return nn.LayerNorm(use_fast_variance=False)(x)[:, 0]


def _mlp(x: jax.Array, hidden: int, activation: Any = nn.gelu) -> jax.Array:
    return nn.Dense(x.shape[-1])(activation(nn.Dense(hidden)(x)))


class ConvNeXt(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.LayerNorm()(nn.Conv(96, (4, 4), 4)(x))
        for width in (96, 192, 384):
            if width > 96:
                x = nn.Conv(width, (2, 2), 2)(nn.LayerNorm()(x))
            y = _mlp(nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x)), 4 * width)
            x += y * self.param(f"gamma_{width}", nn.initializers.ones, (width,))
        return nn.Dense(1000)(nn.LayerNorm()(x.mean((1, 2))))


class Swin(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.LayerNorm()(nn.Conv(96, (4, 4), 4)(x))
        for _ in range(2):
            for shift in (0, 3):
                x += Windows(shift)(nn.LayerNorm()(x))
                x += _mlp(nn.LayerNorm()(x), 4 * x.shape[-1])
            corners = [x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)]
            x = nn.Dense(2 * x.shape[-1], use_bias=False)(nn.LayerNorm()(jnp.concatenate(corners, -1)))
        return nn.Dense(1000)(nn.LayerNorm()(x).mean((1, 2)))


class Windows(nn.Module):
    """Attention within shifted windows of 7 x 7."""

    shift: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        _, side, _, width = x.shape
        count, heads = side // 7, width // 32

        def windows(image: Any) -> Any:
            return image.reshape(count, 7, count, 7, -1).swapaxes(1, 2).reshape(count**2, 49, -1)

        y = windows(jnp.roll(x, (-self.shift, -self.shift), (1, 2)))
        q, k, v = nn.Dense(3 * width)(y).reshape(-1, 49, 3, heads, 32).transpose(2, 0, 3, 1, 4)
        places = np.indices((7, 7)).reshape(2, -1)
        rows, columns = places[:, :, None] - places[:, None] + 6
        bias = self.param("relative", nn.initializers.zeros, (169, heads))[rows * 13 + columns]
        scores = (q * 32**-0.5) @ k.mT + bias.transpose(2, 0, 1)
        if self.shift:
            bands = np.digitize(np.arange(side), [side - 7, side - self.shift])
            regions = windows(3 * bands[:, None] + bands)
            scores += np.where(regions != regions.swapaxes(1, 2), np.float32(-100), 0)[:, None]
        y = nn.Dense(width)((nn.softmax(scores) @ v).swapaxes(1, 2).reshape(y.shape))
        y = y.reshape(count, count, 7, 7, width).swapaxes(1, 2).reshape(x.shape)
        return jnp.roll(y, (self.shift, self.shift), (1, 2))


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(512, (16, 16), 16)(x).reshape(1, -1, 512)
        for _ in range(3):
            x += _mlp(nn.LayerNorm()(x).swapaxes(1, 2), 256).swapaxes(1, 2)
            x += _mlp(nn.LayerNorm()(x), 2048)
        return nn.Dense(1000)(nn.LayerNorm()(x).mean(1))


class Conformer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Conv(64, (3, 3), 2)(x))
        x = nn.Dense(256)(x.reshape(1, x.shape[1], -1))
        for _ in range(3):
            x += _mlp(nn.LayerNorm()(x), 1024, nn.silu) / 2
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
            y = nn.glu(nn.Conv(512, (1,))(nn.LayerNorm()(x)))
            y = nn.BatchNorm(use_running_average=True)(nn.Conv(256, (31,), feature_group_count=256)(y))
            x += nn.Conv(256, (1,))(nn.silu(y))
            x = nn.LayerNorm()(x + _mlp(nn.LayerNorm()(x), 1024, nn.silu) / 2)
        return nn.log_softmax(nn.Dense(128)(x))


class Denoiser(nn.Module):
    """The U-Net of a diffusion model."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            y = x
            for _ in range(2):
                y = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(32)(y)))
            return y + (x if x.shape[-1] == width else nn.Conv(width, (1, 1))(x))

        x, skips = nn.Conv(64, (3, 3))(x), []
        for width in (64, 128):
            skips.append(x := block(x, width))
            x = nn.Conv(width, (3, 3), 2)(x)
        x += nn.MultiHeadDotProductAttention(1)(nn.GroupNorm(32)(x).reshape(1, -1, 128)).reshape(x.shape)
        for skip in reversed(skips):
            x = jax.image.resize(x, (*skip.shape[:3], x.shape[-1]), "nearest")
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.Conv(3, (3, 3))(nn.silu(nn.GroupNorm(32)(x)))


class Maxim(nn.Module):
    """MAXIM S-2, from the checkout of google-research/maxim that BENCH_MAXIM names. It needs einops."""

    @nn.compact
    def __call__(self, x: jax.Array) -> Any:
        build = runpy.run_path(f"{os.environ['BENCH_MAXIM']}/maxim/models/maxim.py")["Model"]
        return build(variant="S-2", num_supervision_scales=3)(x)[-1][-1]


ARCHITECTURES: dict[str, tuple[nn.Module, tuple[int, ...]]] = {
    "dinov2": (Dino(), (196, 196, 3)),
    "convnext": (ConvNeXt(), (224, 224, 3)),
    "swin": (Swin(), (224, 224, 3)),
    "mixer": (Mixer(), (224, 224, 3)),
    "conformer": (Conformer(), (1000, 80, 1)),
    "denoiser": (Denoiser(), (64, 64, 3)),
    "maxim": (Maxim(), (704, 1024, 3)),
    "maxim_small": (Maxim(), (256, 384, 3)),
}


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in ARCHITECTURES:
        raise AttributeError(name)
    apply: Callable[..., Any] = ARCHITECTURES[name][0].apply
    return apply
