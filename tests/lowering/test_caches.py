"""A cache costs one pass, however it is laid out and written."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.options import CpuOptions, Options
from jax import lax
from lowering.comparing import RUNTIMES, Dynamic, Suite, floats, graph_of

from coldchain.graph import constants
from coldchain.graph.ir import DEFAULT_ENTRY, Model
from coldchain.graph.table import VIEWS

LAYERS, LENGTH = 4, 6


def whole(cache, layer, row, at, axis):
    starts = [layer, *[0] * (cache.ndim - 1)]
    starts[axis] = at
    return lax.dynamic_update_slice(cache, row[None], starts)


def indexed(cache, layer, row, at, axis):
    return cache.at[layer, *[slice(None)] * (axis - 1), at].set(row.squeeze(axis - 1))


def nested(cache, layer, row, at, axis):
    return cache.at[layer].set(lax.dynamic_update_slice_in_dim(cache[layer], row, at, axis - 1))


def decoder(write, axis, order=range(LAYERS), rows=1):
    def step(cache, at):
        x = lax.slice_in_dim(cache[0], 0, rows, axis=axis - 1)
        for layer in order:
            cache = write(cache, layer, jnp.tanh(x), at, axis)
            x = x + cache[layer].mean(axis - 1, keepdims=True)
        return x, cache

    return step


def stacked(cache, at):
    x, parts = cache[0, :, :1], []
    for part in cache:
        parts.append(lax.dynamic_update_slice_in_dim(part, jnp.tanh(x), at, 1))
        x = x + parts[-1].mean(1, keepdims=True)
    return x, jnp.stack(parts)


def together(cache, at):
    """Keys and values in one array."""
    x = cache[0, 0, :, :1]
    for layer in range(LAYERS):
        for side in range(2):
            cache = lax.dynamic_update_slice(cache, (x + side)[None, None], (layer, side, 0, at, 0, 0))
        x = (cache[layer, 0] * cache[layer, 1]).mean(1, keepdims=True)
    return x, cache


USUAL = floats(LAYERS, 1, LENGTH, 2, 8)
STEPS = {
    "whole": (decoder(whole, 2), USUAL),
    "two_rows": (decoder(whole, 2, rows=2), USUAL),
    "backwards": (decoder(whole, 2, order=range(LAYERS)[::-1]), USUAL),
    "indexed": (decoder(indexed, 2), USUAL),
    "nested": (decoder(nested, 2), USUAL),
    "stacked": (stacked, USUAL),
    "heads_first": (decoder(whole, 3), floats(LAYERS, 2, 2, LENGTH, 8)),
    "positions_last": (decoder(indexed, 4), floats(LAYERS, 2, 2, 8, LENGTH)),
    "together": (together, floats(LAYERS, 2, 1, LENGTH, 2, 8)),
    "any_batch": (decoder(whole, 2), Dynamic(f"{LAYERS}, b, {LENGTH}, 2, 8")),
    "any_batch_stacked": (stacked, Dynamic(f"{LAYERS}, b, {LENGTH}, 2, 8")),
    "any_length": (decoder(whole, 2), Dynamic(f"{LAYERS}, 1, b + 2, 2, 8")),
}


def random_chain(seed):
    """Writes and reads that overlap in every way, at fixed and at given places."""

    def chain(x, at):
        rng, read = np.random.default_rng(seed), []
        for number in range(8):
            shape = [rng.choice([1, 2, size]) for size in x.shape]
            starts = [at if rng.random() < 0.25 else int(rng.integers(size)) for size in x.shape]
            block = jnp.arange(np.prod(shape)).reshape(shape).astype(x.dtype) + 100 * number
            x = lax.dynamic_update_slice(x, block, starts)
            low = [int(rng.integers(size)) * (rng.random() < 0.5) for size in x.shape]
            read.append(
                lax.slice(x, low, [rng.choice([start + 1, size]) for start, size in zip(low, x.shape, strict=True)])
            )
        return x, read

    return chain


def spoiled(cache):
    """What lay at the place that is written must leave no trace."""
    return np.where(np.arange(LENGTH)[:, None, None] == 3, np.float32("nan"), cache)


CASES = {f"{name}_{at % 100}": (*case, np.int32(at)) for name, case in STEPS.items() for at in (3, 40)}
CASES |= {"negative": (*STEPS["indexed"], np.int32(-2)), "spoiled": (decoder(whole, 2), spoiled(USUAL), np.int32(3))}
CASES |= {f"random_{seed}": (random_chain(seed), floats(3, 4, 8), np.int32(seed - 2)) for seed in range(8)}
CASES |= {"integers": (random_chain(9), np.zeros((3, 4, 8), np.int32), np.int32(1))}
SUITE = Suite(CASES, sizes=[{"b": 1}, {"b": 3}])


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_updates_give_jax_answers(runtime):
    for name in CASES:
        SUITE.check(name, runtime)


@pytest.mark.parametrize("name", STEPS)
def test_the_whole_cache_is_written_once(name):
    model = support.optimized(Model({DEFAULT_ENTRY: graph_of(*STEPS[name], np.int32(0))}))
    graph = model.entries[DEFAULT_ENTRY]
    running = [node for node in constants.split(graph)[0] if node.op not in ("Placeholder", *VIEWS)]
    assert [node.op for node in running if node.output.shape == graph.inputs["x0"].shape] == [
        "TensorStridedSliceUpdate"
    ]


def test_prompt_and_step_share_one_packed_copy_of_the_weights(tmp_path):
    weights = [floats(128, 128, seed=seed) for seed in range(3)]

    def attend(x):
        q, k, v = ((nn.LayerNorm(use_bias=False).apply({"params": {"scale": floats(128)}}, x) @ w) for w in weights)
        return jax.nn.dot_product_attention(*(each.reshape(1, -1, 2, 64) for each in (q, k, v)))

    entries = {name: graph_of(attend, floats(1, length, 128)) for name, length in (("prompt", 2048), ("step", 1))}
    support.write_model(Model(entries), "litert", tmp_path)
    options = Options(cpu_options=CpuOptions(xnnpack_weight_cache_path=str(tmp_path / "packed")))
    CompiledModel.from_file(str(tmp_path / "model.tflite"), options=options).close()
    for file in ("model.tflite", "packed"):
        assert 1 < (tmp_path / file).stat().st_size / sum(w.nbytes for w in weights) < 1.3
