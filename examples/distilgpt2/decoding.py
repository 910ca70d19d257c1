"""Greedy decoding, and the calls that it makes as examples. To try it in JAX: python decoding.py PROMPT"""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from model import HEADS, LAYERS, WIDTH, step
from safetensors.flax import load_file
from tokenizers import CompiledTokenizer, Tokenizer

REPOSITORY = "distilbert/distilgpt2"
CONTEXT = 64  # the cache's length in configs/distilgpt2.yaml

Tree = dict[str, Any]
Step = Callable[..., Tree]


@cache
def tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def jax_model() -> Step:
    return partial(jax.jit(step), load_file(hf_hub_download(REPOSITORY, "model.safetensors")))


def calls(model: Step, prompt: str) -> Iterator[Tree]:
    """The inputs of each call in greedy decoding: the prompt, then each chosen token, until the cache is full."""
    empty = np.zeros((LAYERS, 1, CONTEXT, HEADS, WIDTH // HEADS), np.float32)
    inputs: Tree = {
        "tokens": np.array([tokenizer().encode(prompt).ids], np.int32),
        "start": np.array(0, np.int32),
        "cache": {"keys": empty, "values": empty},
    }
    while (end := inputs["start"] + inputs["tokens"].shape[1]) <= CONTEXT:
        yield inputs
        outputs = model(**inputs)
        chosen = np.array([np.argmax(outputs["logits"], axis=-1)], np.int32)
        inputs = {"tokens": chosen, "start": np.array(end, np.int32), "cache": outputs["cache"]}


def complete(model: Step, prompt: str, length: int) -> list[int]:
    """The `length` tokens that follow the prompt."""
    return [inputs["tokens"].item() for inputs in islice(calls(model, prompt), 1, length + 1)]


def examples() -> Iterator[Tree]:
    return islice(calls(jax_model(), "The best way to keep food fresh is"), 3)


if __name__ == "__main__":
    print(sys.argv[1] + tokenizer().decode(complete(jax_model(), sys.argv[1], length=20)))
