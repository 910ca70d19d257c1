"""ResNet-18 in Flax, on the ImageNet weights of timm/resnet18.a1_in1k."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)

Conv = partial(nn.Conv, use_bias=False)
BatchNorm = partial(nn.BatchNorm, use_running_average=True)


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = Conv(self.width, (3, 3), self.stride, padding=1, name="conv1")(x)
        y = nn.relu(BatchNorm(name="bn1")(y))
        y = Conv(self.width, (3, 3), padding=1, name="conv2")(y)
        y = BatchNorm(name="bn2")(y)
        if self.stride > 1:
            x = Conv(self.width, (1, 1), self.stride, name="downsample_0")(x)
            x = BatchNorm(name="downsample_1")(x)
        return nn.relu(x + y)


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        x = Conv(64, (7, 7), 2, padding=3, name="conv1")((image - MEAN) / STD)
        x = nn.relu(BatchNorm(name="bn1")(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=[(1, 1), (1, 1)])
        for stage, width in enumerate((64, 128, 256, 512), start=1):
            x = Block(width, stride=1 if stage == 1 else 2, name=f"layer{stage}_0")(x)
            x = Block(width, stride=1, name=f"layer{stage}_1")(x)
        return nn.Dense(1000, name="fc")(x.mean(axis=(1, 2)))


def from_pytorch(weights: dict[str, jax.Array]) -> Any:
    """Flax's variables, from PyTorch's names and layouts."""
    variables = {}
    for name, value in weights.items():
        *path, leaf = name.replace(".0.", "_0.").replace(".1.", "_1.").split(".")
        match leaf, value.ndim:
            case "weight", 4:
                variables["params", *path, "kernel"] = value.transpose(2, 3, 1, 0)
            case "weight", 2:
                variables["params", *path, "kernel"] = value.T
            case "weight", 1:
                variables["params", *path, "scale"] = value
            case "bias", _:
                variables["params", *path, "bias"] = value
            case "running_mean" | "running_var", _:
                variables["batch_stats", *path, leaf.removeprefix("running_")] = value
    return unflatten_dict(variables)


def classify(weights: dict[str, jax.Array], image: jax.Array) -> jax.Array:
    """Logits of the 1,000 ImageNet classes, for RGB images with values from 0 to 1."""
    return ResNet18().apply(from_pytorch(weights), image)


def saliency(weights: dict[str, jax.Array], image: jax.Array) -> jax.Array:
    """How much each pixel moves the score of the image's top class."""
    return jax.grad(lambda pixels: classify(weights, pixels).max(axis=-1).sum())(image)
