"""Examples for the sentence encoder: batches of several sizes and lengths."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer

BATCHES = [
    ["The train to the coast leaves at nine."],
    ["How do I reset my password?", "Bake for forty minutes, until golden."],
    ["Rain again.", "The committee postponed its vote until the audit was complete.", "She plays the cello."],
    ["Vaccines must stay between two and eight degrees from the factory to the clinic, or they lose their effect."],
    ["Shares fell 3% after the earnings call.", "A goal in the last minute won the match!"],
    ["Photosynthesis turns light into chemical energy.", "Is the museum open on Mondays?"],
    ["My order arrived late and the box was damaged.", "Thank you so much", "Install the package and run the tests."],
    ["The old lighthouse keeper climbed the stairs for the last time, and looked out over the grey water."],
]


@cache
def tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")).compile()


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    """The model's inputs, padded to the longest sentence."""
    encodings = tokenizer().encode_batch(sentences, padding=Padding())
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int32),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int32),
    }


def batches() -> Iterator[dict[str, np.ndarray]]:
    return map(tokenize, BATCHES)
