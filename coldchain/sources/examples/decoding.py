"""Recognise a model that generates tokens, and continue its examples one token at a time."""

import re
from collections.abc import Iterator, Sequence
from itertools import cycle, pairwise

import numpy as np

from coldchain.core.records import Signature
from coldchain.sources import sizes
from coldchain.sources.examples import making
from coldchain.sources.examples.state import State
from coldchain.store.arrays import Arrays
from coldchain.store.rollouts import Decoding

POSITION = re.compile(r"pos|start|index|idx|offset|step|past|time|cur|cache_len|^[nti]$", re.IGNORECASE)
TOKENS = re.compile(r"tok|word|char|(^|_)ids?$", re.IGNORECASE)
NOT_TOKENS = re.compile(r"mask|len|type|segment", re.IGNORECASE)
SCORES = re.compile(r"logit|prob|score|next|tok", re.IGNORECASE)


def recognised(entry: str, signature: Signature, state: State, calls: Sequence[Arrays]) -> Decoding | None:
    """By what the first calls hold, and where they do not tell, by the names of the inputs."""
    whole = [name for name, spec in signature.inputs.items() if name not in state and "int" in spec.dtype]
    likely = [name for name in whole if not NOT_TOKENS.search(name) and not POSITION.search(name)]
    if not likely:
        return None
    tokens = min(likely, key=lambda name: not TOKENS.search(name))
    highest = max(int(call[tokens].max()) for call in calls)

    def can_choose(name: str) -> bool:
        spec = signature.outputs[name]
        width = (spec.shape or (1,))[-1]
        if "int" in spec.dtype:
            return bool(SCORES.search(name) or TOKENS.search(name))
        return spec.dtype.startswith("float") and isinstance(width, int) and width > max(highest, 1)

    def counts_tokens(name: str) -> bool:
        steps = [(int(a[name].min()) + length(a, tokens), int(b[name].min())) for a, b in pairwise(calls)]
        moves = [expected == actual for expected, actual in steps if actual]
        return all(moves) if len(moves) > 1 else bool(POSITION.search(name))

    scores = [name for name in signature.outputs if name not in state.values() and can_choose(name)]
    if not scores:
        return None
    position = next((name for name in whole if name != tokens and counts_tokens(name)), None)
    chosen = min(scores, key=lambda name: ("int" in signature.outputs[name].dtype, not SCORES.search(name)))
    return Decoding(entry=entry, tokens=tokens, scores=chosen, position=position)


def length(call: Arrays, tokens: str) -> int:
    """How many tokens a call reads, of each sequence in its batch."""
    return int(call[tokens].shape[-1]) if call[tokens].ndim > 1 else 1


def continued(
    decoding: Decoding, signature: Signature, calls: Sequence[Arrays], constraints: Sequence[str]
) -> Iterator[Arrays]:
    """What may follow the last of these calls: their tokens again, as few at a time as the model takes."""
    tokens, position, last = decoding.tokens, decoding.position, calls[-1]
    specs = {name: signature.inputs[name] for name in last}
    found = sizes.found_in(last, specs)
    word = (specs[tokens].shape or (1,))[-1]
    if isinstance(word, str) and last[tokens].ndim > 1:
        found[word] = next(n for n in range(1, found[word] + 1) if not sizes.broken(constraints, found | {word: n}))
    step = making.resized(last, specs, found)
    width = length(step, tokens)
    pieces = [call[tokens] for call in calls if call[tokens].ndim < 2] or [
        call[tokens][..., at : at + width] for call in calls for at in range(length(call, tokens) - width + 1)[::width]
    ]
    moved = length(last, tokens)
    for piece in cycle(pieces):
        at = {position: np.asarray(step[position] + moved, step[position].dtype)} if position else {}
        yield step | {tokens: piece} | at
        moved += width
