"""Examples for the language model, from prose that is on this machine already: Python's language reference (PSF
licence) and the descriptions of scikit-learn's data sets (BSD). Text like your users' would serve them better."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 256
TOPICS = ("types", "compound", "specialnames", "debugger", "formatstrings", "comparisons", "import", "calls", "strings")
UNSEEN_TOPICS = ("objects", "execmodel")


@cache
def tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def pieces(texts: list[str], count: int) -> Iterator[dict[str, np.ndarray]]:
    """The first `LENGTH` tokens of each text, then the next, until there are `count` pieces."""
    encoded = [tokenizer().encode(" ".join(text.split())).ids for text in texts]
    starts = range(0, max(map(len, encoded)), LENGTH)
    whole = [ids[start : start + LENGTH] for start in starts for ids in encoded if len(ids) >= start + LENGTH]
    return ({"tokens": np.array([ids], np.int32)} for ids in whole[:count])


def examples() -> Iterator[dict[str, np.ndarray]]:
    """8,192 tokens."""
    descriptions = sorted(files("sklearn.datasets.descr").iterdir(), key=lambda file: file.name)
    texts = [file.read_text() for file in descriptions if file.name.endswith(".rst")]
    return pieces([*texts, *(topics[name] for name in TOPICS)], 32)


def unseen() -> Iterator[dict[str, np.ndarray]]:
    """1,024 other tokens."""
    return pieces([topics[name] for name in UNSEEN_TOPICS], 4)
