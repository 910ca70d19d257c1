"""Pretrained transformers as plain JAX functions of their PyTorch weights."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

HEAD_WIDTH = 64
DINO_SIDE, DINO_PATCH = 37, 14


class Weights:
    """The weights below one prefix, and the layers that they make."""

    def __init__(self, weights: Mapping[str, Array], prefix: str = "") -> None:
        self.weights, self.prefix = weights, prefix

    def __getitem__(self, name: str) -> Array:
        return jnp.asarray(self.weights[self.prefix + name])

    def under(self, name: str) -> "Weights":
        return Weights(self.weights, f"{self.prefix}{name}.")

    def blocks(self, name: str) -> list["Weights"]:
        start = f"{self.prefix}{name}."
        numbers = {int(key.removeprefix(start).partition(".")[0]) for key in self.weights if key.startswith(start)}
        return [self.under(f"{name}.{number}") for number in sorted(numbers)]

    def dense(self, name: str, x: Array, transposed: bool = True) -> Array:
        y = x @ (self[f"{name}.weight"].T if transposed else self[f"{name}.weight"])
        return y + self[f"{name}.bias"] if f"{self.prefix}{name}.bias" in self.weights else y

    def norm(self, name: str, x: Array, epsilon: float) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
        return scaled * self[f"{name}.weight"] + self[f"{name}.bias"]

    def convolve(self, name: str, x: Array, stride: int, padding: str | list[tuple[int, int]] = "VALID") -> Array:
        sides = "HW"[4 - x.ndim :]
        layout = (f"N{sides}C", f"OI{sides}", f"N{sides}C")
        y = jax.lax.conv_general_dilated(x, self[f"{name}.weight"], [stride] * len(sides), padding, None, None, layout)
        return y + self[f"{name}.bias"]


def gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def attend(query: Array, key: Array, value: Array, causal: bool = False) -> Array:
    q, k, v = (x.reshape(*x.shape[:2], -1, HEAD_WIDTH) for x in (query, key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * HEAD_WIDTH**-0.5, k)
    if causal:
        scores = jnp.where(jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1]), scores, -1e9)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(query.shape)


def gpt2(weights: Mapping[str, Array], tokens: Array) -> Array:
    top = Weights(weights)
    x = top["wte.weight"][tokens] + top["wpe.weight"][: tokens.shape[1]]
    for block in top.blocks("h"):
        query, key, value = jnp.split(block.dense("attn.c_attn", block.norm("ln_1", x, 1e-5), False), 3, -1)
        x += block.dense("attn.c_proj", attend(query, key, value, causal=True), False)
        x += block.dense("mlp.c_proj", jax.nn.gelu(block.dense("mlp.c_fc", block.norm("ln_2", x, 1e-5), False)), False)
    return top.norm("ln_f", x, 1e-5) @ top["wte.weight"].T


def distilbert(weights: Mapping[str, Array], tokens: Array) -> Array:
    top = Weights(weights)
    tables = top.under("distilbert.embeddings")
    x = tables["word_embeddings.weight"][tokens] + tables["position_embeddings.weight"][: tokens.shape[1]]
    x = tables.norm("LayerNorm", x, 1e-12)
    for block in top.blocks("distilbert.transformer.layer"):
        query, key, value = (block.dense(f"attention.{part}_lin", x) for part in "qkv")
        x = block.norm("sa_layer_norm", x + block.dense("attention.out_lin", attend(query, key, value)), 1e-12)
        x = block.norm("output_layer_norm", x + block.dense("ffn.lin2", gelu(block.dense("ffn.lin1", x))), 1e-12)
    return top.dense("classifier", jax.nn.relu(top.dense("pre_classifier", x[:, 0])))


def vit(weights: Mapping[str, Array], image: Array) -> Array:
    top = Weights(weights, "vit.")
    x = _patches(top, image * 2 - 1, 16) + top["embeddings.position_embeddings"]
    for block in top.blocks("encoder.layer"):
        x += _image_attention(block, block.norm("layernorm_before", x, 1e-12))
        hidden = gelu(block.dense("intermediate.dense", block.norm("layernorm_after", x, 1e-12)))
        x += block.dense("output.dense", hidden)
    return Weights(weights).dense("classifier", top.norm("layernorm", x, 1e-12)[:, 0])


def dinov2(weights: Mapping[str, Array], image: Array) -> dict[str, Array]:
    top, side = Weights(weights), image.shape[1] // DINO_PATCH
    x = _patches(top, (image - np.array([0.485, 0.456, 0.406])) / np.array([0.229, 0.224, 0.225]), DINO_PATCH)
    positions = top["embeddings.position_embeddings"]
    grid = jax.image.resize(
        positions[0, 1:].reshape(DINO_SIDE, DINO_SIDE, -1), (side, side, x.shape[-1]), "cubic", False
    )
    x += jnp.concatenate([positions[:, :1], grid.reshape(1, side * side, -1)], 1)
    for block in top.blocks("encoder.layer"):
        x += _image_attention(block, block.norm("norm1", x, 1e-6)) * block["layer_scale1.lambda1"]
        hidden = gelu(block.dense("mlp.fc1", block.norm("norm2", x, 1e-6)))
        x += block.dense("mlp.fc2", hidden) * block["layer_scale2.lambda1"]
    x = top.norm("layernorm", x, 1e-6)
    return {"last_hidden_state": x, "pooler_output": x[:, 0]}


def whisper_encoder(weights: Mapping[str, Array], features: Array) -> Array:
    encoder = Weights(weights, "model.encoder.")
    heard = gelu(encoder.convolve("conv1", features.mT, 1, [(1, 1)]))
    heard = gelu(encoder.convolve("conv2", heard, 2, [(1, 1)])) + encoder["embed_positions.weight"]
    for block in encoder.blocks("layers"):
        heard = _speech_mlp(block, _speech_attention(block, "self_attn", heard))
    return encoder.norm("layer_norm", heard, 1e-5)


def whisper(weights: Mapping[str, Array], features: Array, tokens: Array) -> Array:
    heard, decoder = whisper_encoder(weights, features), Weights(weights, "model.decoder.")
    x = decoder["embed_tokens.weight"][tokens] + decoder["embed_positions.weight"][: tokens.shape[1]]
    for block in decoder.blocks("layers"):
        x = _speech_attention(block, "self_attn", x, causal=True)
        x = _speech_mlp(block, _speech_attention(block, "encoder_attn", x, heard))
    return decoder.norm("layer_norm", x, 1e-5) @ decoder["embed_tokens.weight"].T


def _patches(top: Weights, image: Array, side: int) -> Array:
    x = top.convolve("embeddings.patch_embeddings.projection", image, side)
    return jnp.concatenate([top["embeddings.cls_token"], x.reshape(1, -1, x.shape[-1])], 1)


def _image_attention(block: Weights, x: Array) -> Array:
    query, key, value = (block.dense(f"attention.attention.{part}", x) for part in ("query", "key", "value"))
    return block.dense("attention.output.dense", attend(query, key, value))


def _speech_attention(block: Weights, name: str, x: Array, memory: Array | None = None, causal: bool = False) -> Array:
    normed = block.norm(f"{name}_layer_norm", x, 1e-5)
    key, value = (block.dense(f"{name}.{part}_proj", normed if memory is None else memory) for part in "kv")
    return x + block.dense(f"{name}.out_proj", attend(block.dense(f"{name}.q_proj", normed), key, value, causal))


def _speech_mlp(block: Weights, x: Array) -> Array:
    return x + block.dense("fc2", gelu(block.dense("fc1", block.norm("final_layer_norm", x, 1e-5))))
