"""What an output is, and the figures that people use for outputs of that kind."""

import re

import numpy as np

from coldchain.core.records import Meaning
from coldchain.store.arrays import Array

VOCABULARY = 4096  # a model of token ids with an output this wide scores tokens; no hidden state is as wide
EXACT_FLOATS = 2**23  # from here on every float32 is whole
SMALLEST_PROBABILITY = 1e-7
NAMES: dict[Meaning, str] = {"logits": "logit", "probabilities": "prob|score", "embedding": "embed"}


def infer(name: str, rows: Array, is_masked: bool = False, reads_ids: bool = False) -> Meaning:
    """From what the last op leaves in every answer, whichever way it was spelt, or else from the name.

    `rows` are vectors along the output's last axis, with NaN at masks.
    """
    data, width = rows[np.isfinite(rows)], rows.shape[-1]
    if not data.size:
        return "values"
    named = next((meaning for meaning, word in NAMES.items() if re.search(word, name, re.IGNORECASE)), None)
    are_shares = data.min() >= 0 and data.max() <= 1
    rows = rows[np.isfinite(rows).any(1)]
    if data.size >= 16 and np.ptp(data) and np.abs(data).max() < EXACT_FLOATS and np.array_equal(data, np.rint(data)):
        return "probabilities" if named == "probabilities" and are_shares else "ids"
    if width > 1:
        if are_shares and _are_one(np.nansum(rows, 1)):
            return "probabilities"
        if data.max() <= 1e-3 and _are_one(np.nansum(np.exp(rows), 1)):
            return "logits"
        if _are_one(np.nansum(np.square(rows), 1)):
            return "embedding"
    if named and (named != "probabilities" or are_shares):
        return named
    return "logits" if width > 1 and (is_masked or (reads_ids and width > VOCABULARY)) else "values"


def are_exclusive(rows: Array) -> bool:
    """Whether probabilities are of classes that exclude each other, not each of its own event."""
    return rows.shape[-1] > 1 and _are_one(np.nansum(rows[np.isfinite(rows).any(1)], 1))


def divergences(got: Array, want: Array, meaning: Meaning, exclusive: bool) -> Array:
    """KL(source, converted) of each row, in nats. Rows that the source masks whole are left out."""
    got, want = (each.reshape(-1, want.shape[-1]) for each in (got, want))
    step = max(1, (1 << 18) // want.shape[1])  # in pieces that stay in the processor's cache
    parts = []
    with np.errstate(all="ignore"):
        for start in range(0, len(want), step):
            p, q = (_log_probabilities(each[start : start + step], meaning, exclusive) for each in (want, got))
            chances = np.exp(p)
            terms = np.where(chances > 0, chances * (p - q), 0).sum(-1)
            parts.append(terms.reshape(len(p), -1).mean(1)[~np.isnan(p).reshape(len(p), -1).any(1)])
    return np.asarray(np.maximum(np.concatenate(parts), 0))


def cosines(got: Array, want: Array) -> Array:
    got, want = (np.nan_to_num(each.reshape(-1, want.shape[-1]).astype(np.float64)) for each in (got, want))
    sizes = np.linalg.norm(want, axis=1)
    products: Array = (got * want).sum(1) / np.maximum(np.linalg.norm(got, axis=1) * sizes, 1e-300)
    return np.compress(sizes > 0, products)


def top_classes(scores: Array, meaning: Meaning, binary: bool) -> Array:
    """A binary classifier has one score for each row."""
    if meaning == "ids":
        return scores.ravel()
    classes: Array = scores > (0.5 if meaning == "probabilities" else 0) if binary else scores.argmax(-1)
    return classes.ravel()


def _log_probabilities(rows: Array, meaning: Meaning, exclusive: bool) -> Array:
    rows = rows.astype(np.float32 if rows.shape[-1] > VOCABULARY else np.float64)  # good to 1e-6 nats
    if not exclusive:
        rows = np.stack([rows, np.zeros_like(rows) if meaning == "logits" else 1 - rows], -1)
    if meaning == "probabilities":
        rows = np.log(np.maximum(rows, SMALLEST_PROBABILITY))
    rows -= rows.max(-1, keepdims=True)
    rows -= np.log(np.exp(rows).sum(-1, keepdims=True))
    return rows


def _are_one(sums: Array) -> bool:
    return bool(np.all(np.abs(sums - 1) < 5e-3))  # loose enough for a source in 16 bits
