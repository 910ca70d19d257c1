"""A small convolutional classifier for 8x8 handwritten digits."""

import flax.linen as nn
import jax


class DigitsCNN(nn.Module):
    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        """Ten logits for each image. Pixels run from 0 (paper) to 1 (ink)."""
        x = nn.relu(nn.Conv(16, (3, 3))(image))
        x = nn.relu(nn.Conv(32, (3, 3))(x))
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(64)(x.reshape(x.shape[0], -1)))
        return nn.Dense(10)(x)
