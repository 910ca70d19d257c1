"""GPT-2 in Flax with a key-value cache, on the weights of distilbert/distilgpt2."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

VOCABULARY, POSITIONS, LAYERS, WIDTH, HEADS = 50257, 1024, 6, 768, 12

Cache = dict[str, jax.Array]
"""`keys` and `values`, each of shape [layer, batch, position, head, feature]."""

LayerNorm = partial(nn.LayerNorm, epsilon=1e-5)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, keys: jax.Array, values: jax.Array) -> tuple[jax.Array, ...]:
        projected = nn.Dense(3 * WIDTH, name="attn_c_attn")(LayerNorm(name="ln_1")(x))
        query, key, value = jnp.split(projected.reshape(*x.shape[:2], 3 * HEADS, WIDTH // HEADS), 3, axis=2)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, key, positions[0], axis=1)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, positions[0], axis=1)

        is_past = jnp.arange(keys.shape[1]) <= positions[:, None]
        attended = nn.dot_product_attention(query, keys, values, mask=is_past[None, None])
        x += nn.Dense(WIDTH, name="attn_c_proj")(attended.reshape(x.shape))

        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="mlp_c_fc")(LayerNorm(name="ln_2")(x)))
        return x + nn.Dense(WIDTH, name="mlp_c_proj")(hidden), keys, values


class GPT2(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array, start: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        words = nn.Embed(VOCABULARY, WIDTH, name="wte")
        positions = start + jnp.arange(tokens.shape[1])
        x = words(tokens) + nn.Embed(POSITIONS, WIDTH, name="wpe")(positions)

        all_keys, all_values = [], []
        for index in range(LAYERS):
            x, keys, values = Block(name=f"h_{index}")(x, positions, cache["keys"][index], cache["values"][index])
            all_keys.append(keys)
            all_values.append(values)

        logits = words.attend(LayerNorm(name="ln_f")(x[:, -1]))
        return logits, {"keys": jnp.stack(all_keys), "values": jnp.stack(all_values)}


def from_pytorch(weights: dict[str, jax.Array]) -> Any:
    """Flax's variables, from PyTorch's names. GPT-2 stores its kernels as Flax does."""
    params = {}
    for name, value in weights.items():
        if name.endswith(".attn.bias"):  # a stored causal mask
            continue
        name = name.removeprefix("transformer.")
        *path, leaf = name.replace("h.", "h_").replace("attn.c_", "attn_c_").replace("mlp.", "mlp_").split(".")
        if leaf == "weight":
            leaf = "embedding" if path[-1] in ("wte", "wpe") else "kernel" if value.ndim == 2 else "scale"
        params[*path, leaf] = value
    return {"params": unflatten_dict(params)}


def step(weights: dict[str, jax.Array], tokens: jax.Array, start: jax.Array, cache: Cache) -> dict[str, Any]:
    """Read `tokens`, which follow the `start` tokens already in the cache, and score the next one.

    Call it once with the whole prompt, then with one token at a time.
    """
    logits, cache = GPT2().apply(from_pytorch(weights), tokens, start, cache)
    return {"logits": logits, "cache": cache}
