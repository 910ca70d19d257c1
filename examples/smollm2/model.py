"""A Llama-style language model in plain JAX, on the weights of HuggingFaceTB/SmolLM2-135M."""

import jax
import jax.numpy as jnp

HEADS, KEY_HEADS, FEATURES = 9, 3, 64
CONTEXT = 512  # the cache's length
ROPE_BASE, EPSILON = 100_000.0, 1e-5

Tensors = dict[str, jax.Array]


def score(weights: Tensors, tokens: jax.Array) -> Tensors:
    """The logits after each of `tokens`, with no cache."""
    x, _, _ = _decode(weights, tokens, 0)
    return {"logits": x @ _table(weights).T}


def prompt(weights: Tensors, tokens: jax.Array) -> Tensors:
    """Start a text: score the token that follows `tokens`, and fill a new cache."""
    x, keys, values = _decode(weights, tokens, 0)
    room = [(0, 0), (0, 0), (0, CONTEXT - tokens.shape[1]), (0, 0), (0, 0)]
    return {
        "logits": x[:, -1] @ _table(weights).T,
        "new_keys": jnp.pad(keys, room),
        "new_values": jnp.pad(values, room),
    }


def step(weights: Tensors, tokens: jax.Array, start: jax.Array, keys: jax.Array, values: jax.Array) -> Tensors:
    """Read `tokens`, which follow the `start` tokens in the cache of [layer, batch, position, head, feature]."""
    x, keys, values = _decode(weights, tokens, start, (keys, values))
    return {"logits": x[:, -1] @ _table(weights).T, "new_keys": keys, "new_values": values}


def flat_step(weights: Tensors, tokens: jax.Array, start: jax.Array, keys: jax.Array, values: jax.Array) -> Tensors:
    """The same with a cache of [layer, position, head, feature], since a GPU takes no more than four axes."""
    outputs = step(weights, tokens, start, keys[:, None], values[:, None])
    return outputs | {name: outputs[name][:, 0] for name in ("new_keys", "new_values")}


def _table(weights: Tensors) -> jax.Array:
    return weights["model.embed_tokens.weight"].astype(jnp.float32)


def _decode(
    weights: Tensors, tokens: jax.Array, start: jax.Array | int, cache: tuple[jax.Array, ...] | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The last layer's features, and every layer's keys and values."""

    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[f"model.{name}_proj.weight"].astype(jnp.float32).T

    def norm(x: jax.Array, name: str) -> jax.Array:
        gain = weights[f"model.{name}.weight"].astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + EPSILON) * gain

    positions = start + jnp.arange(tokens.shape[1])
    is_past = jnp.arange(cache[0].shape[2] if cache else tokens.shape[1]) <= positions[:, None]
    angles = positions[:, None, None] * ROPE_BASE ** -(jnp.arange(0, FEATURES, 2) / FEATURES)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def turned(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    x, all_keys, all_values = _table(weights)[tokens], [], []
    for index in range(sum(name.endswith("input_layernorm.weight") for name in weights)):
        layer = f"layers.{index}"
        y = norm(x, f"{layer}.input_layernorm")
        query, keys, values = (
            dense(y, f"{layer}.self_attn.{part}").reshape(*tokens.shape, heads, FEATURES)
            for part, heads in (("q", HEADS), ("k", KEY_HEADS), ("v", KEY_HEADS))
        )
        query, keys = turned(query), turned(keys)
        if cache:
            place = (index, 0, start, 0, 0)
            cache = tuple(
                jax.lax.dynamic_update_slice(old, new[None], place)
                for old, new in zip(cache, (keys, values), strict=True)
            )
            keys, values = cache[0][index], cache[1][index]
        all_keys.append(keys)
        all_values.append(values)
        attended = jax.nn.dot_product_attention(query, keys, values, mask=is_past[None, None])
        x += dense(attended.reshape(x.shape), f"{layer}.self_attn.o")

        y = norm(x, f"{layer}.post_attention_layernorm")
        x += dense(jax.nn.silu(dense(y, f"{layer}.mlp.gate")) * dense(y, f"{layer}.mlp.up"), f"{layer}.mlp.down")
    keys, values = cache or (jnp.stack(all_keys), jnp.stack(all_values))
    return norm(x, "norm"), keys, values
