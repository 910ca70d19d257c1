"""Examples for generating: a prompt, and the tokens that follow it. coldchain supplies the cache."""

from collections.abc import Iterator

import numpy as np
from texts import examples

PROMPT, STEPS = 48, 32


def prompts() -> Iterator[dict[str, np.ndarray]]:
    yield {"tokens": next(examples())["tokens"][:, :PROMPT]}


def steps() -> Iterator[dict[str, np.ndarray]]:
    tokens = next(examples())["tokens"]
    for start in range(PROMPT, PROMPT + STEPS):
        yield {"tokens": tokens[:, start : start + 1], "start": np.array(start)}
