"""A BERT sentence encoder in Flax, on the weights of sentence-transformers/all-MiniLM-L6-v2."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

VOCABULARY, POSITIONS, LAYERS, WIDTH, HEADS = 30522, 512, 6, 384, 12

Shape = tuple[int, ...]
LayerNorm = partial(nn.LayerNorm, epsilon=1e-12)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        attended = nn.MultiHeadDotProductAttention(HEADS, name="attention")(x, mask=mask)
        x = LayerNorm(name="attention_norm")(x + attended)
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="expand")(x), approximate=False)
        return LayerNorm(name="output_norm")(x + nn.Dense(WIDTH, name="contract")(hidden))


class SentenceEncoder(nn.Module):
    @nn.compact
    def __call__(self, input_ids: jax.Array, attention_mask: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH, name="words")(input_ids)
        x += nn.Embed(POSITIONS, WIDTH, name="positions")(jnp.arange(input_ids.shape[1]))
        x += nn.Embed(2, WIDTH, name="segments")(jnp.zeros_like(input_ids))
        x = LayerNorm(name="norm")(x)

        is_token = attention_mask > 0
        for index in range(LAYERS):
            x = Layer(name=f"layer_{index}")(x, mask=is_token[:, None, None, :])

        total = jnp.sum(x, axis=1, where=is_token[..., None])
        return total / jnp.maximum(jnp.linalg.norm(total, axis=-1, keepdims=True), 1e-12)


def from_pytorch(weights: dict[str, jax.Array]) -> Any:
    """Flax's variables, from PyTorch's names and layouts."""

    def norm(name: str) -> dict[str, jax.Array]:
        return {"scale": weights[f"{name}.LayerNorm.weight"], "bias": weights[f"{name}.LayerNorm.bias"]}

    def dense(name: str, inputs: Shape = (WIDTH,), outputs: Shape = (WIDTH,)) -> dict[str, jax.Array]:
        kernel, bias = weights[f"{name}.weight"].T, weights[f"{name}.bias"]
        return {"kernel": kernel.reshape(*inputs, *outputs), "bias": bias.reshape(outputs)}

    def layer(name: str) -> dict[str, Any]:
        heads = (HEADS, WIDTH // HEADS)
        attention = {part: dense(f"{name}.attention.self.{part}", outputs=heads) for part in ("query", "key", "value")}
        return {
            "attention": attention | {"out": dense(f"{name}.attention.output.dense", inputs=heads)},
            "attention_norm": norm(f"{name}.attention.output"),
            "expand": dense(f"{name}.intermediate.dense", outputs=(4 * WIDTH,)),
            "contract": dense(f"{name}.output.dense", inputs=(4 * WIDTH,)),
            "output_norm": norm(f"{name}.output"),
        }

    return {
        "params": {
            "words": {"embedding": weights["embeddings.word_embeddings.weight"]},
            "positions": {"embedding": weights["embeddings.position_embeddings.weight"]},
            "segments": {"embedding": weights["embeddings.token_type_embeddings.weight"]},
            "norm": norm("embeddings"),
            **{f"layer_{index}": layer(f"encoder.layer.{index}") for index in range(LAYERS)},
        }
    }


def embed(weights: dict[str, jax.Array], input_ids: jax.Array, attention_mask: jax.Array) -> dict[str, jax.Array]:
    """A unit vector for each sentence. The dot product of two is their similarity."""
    return {"embedding": SentenceEncoder().apply(from_pytorch(weights), input_ids, attention_mask)}
