"""Whisper in plain JAX, on the weights of openai/whisper-tiny."""

import jax
import jax.numpy as jnp

LAYERS, HEADS, FEATURES = 4, 6, 64

Tensors = dict[str, jax.Array]


def listen(weights: Tensors, features: jax.Array) -> Tensors:
    """From 30 seconds of log-mel features, what each layer of the decoder attends to."""
    x = features
    for name, stride in (("conv1", 1), ("conv2", 2)):
        kernel = weights[f"model.encoder.{name}.weight"]
        x = jax.lax.conv_general_dilated(x, kernel, [stride], [(1, 1)], dimension_numbers=("NWC", "OIW", "NWC"))
        x = jax.nn.gelu(x + weights[f"model.encoder.{name}.bias"], approximate=False)
    x += weights["model.encoder.embed_positions.weight"]
    for index in range(LAYERS):
        layer = f"encoder.layers.{index}"
        y = _norm(weights, f"{layer}.self_attn_layer_norm", x)
        keys, values = (_heads(weights, f"{layer}.self_attn.{part}_proj", y) for part in "kv")
        x += _attend(weights, f"{layer}.self_attn", y, keys, values)
        x += _feed_forward(weights, layer, x)
    x = _norm(weights, "encoder.layer_norm", x)

    def of_each_layer(part: str) -> jax.Array:
        return jnp.stack([_heads(weights, f"decoder.layers.{at}.encoder_attn.{part}_proj", x) for at in range(LAYERS)])

    return {"heard_keys": of_each_layer("k"), "heard_values": of_each_layer("v")}


def step(weights: Tensors, tokens: jax.Array, start: jax.Array, cache: Tensors, audio: Tensors) -> dict[str, object]:
    """Read `tokens`, which follow the `start` tokens in the cache of [layer, batch, position, head, feature]."""
    table, positions = weights["model.decoder.embed_tokens.weight"], start + jnp.arange(tokens.shape[1])
    is_past = (jnp.arange(cache["keys"].shape[2]) <= positions[:, None])[None, None]
    x = table[tokens] + weights["model.decoder.embed_positions.weight"][positions]
    new: dict[str, list[jax.Array]] = {"keys": [], "values": []}
    for index in range(LAYERS):
        layer = f"decoder.layers.{index}"
        y = _norm(weights, f"{layer}.self_attn_layer_norm", x)
        for name, layers in new.items():
            own = _heads(weights, f"{layer}.self_attn.{name[0]}_proj", y)
            layers.append(jax.lax.dynamic_update_slice_in_dim(cache[name][index], own, start, axis=1))
        x += _attend(weights, f"{layer}.self_attn", y, new["keys"][-1], new["values"][-1], is_past)
        y = _norm(weights, f"{layer}.encoder_attn_layer_norm", x)
        x += _attend(weights, f"{layer}.encoder_attn", y, audio["keys"][index], audio["values"][index])
        x += _feed_forward(weights, layer, x)
    logits = _norm(weights, "decoder.layer_norm", x[:, -1]) @ table.T
    return {"logits": logits, "new": {name: jnp.stack(layers) for name, layers in new.items()}}


def _dense(weights: Tensors, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"model.{name}.weight"].T + weights.get(f"model.{name}.bias", 0.0)


def _heads(weights: Tensors, name: str, x: jax.Array) -> jax.Array:
    return _dense(weights, name, x).reshape(*x.shape[:2], HEADS, FEATURES)


def _norm(weights: Tensors, name: str, x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return scaled * weights[f"model.{name}.weight"] + weights[f"model.{name}.bias"]


def _attend(
    weights: Tensors, name: str, x: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    attended = jax.nn.dot_product_attention(_heads(weights, f"{name}.q_proj", x), keys, values, mask=mask)
    return _dense(weights, f"{name}.out_proj", attended.reshape(x.shape))


def _feed_forward(weights: Tensors, layer: str, x: jax.Array) -> jax.Array:
    hidden = _dense(weights, f"{layer}.fc1", _norm(weights, f"{layer}.final_layer_norm", x))
    return _dense(weights, f"{layer}.fc2", jax.nn.gelu(hidden, approximate=False))
