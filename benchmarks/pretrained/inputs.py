"""Inputs that need no download: scikit-learn's photographs, Python's reference manual, and espeak-ng reading it."""

import io
import re
import subprocess
from collections.abc import Iterator
from functools import cache
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from scipy import signal
from scipy.io import wavfile
from sklearn.datasets import load_sample_images
from tokenizers import CompiledTokenizer, Tokenizer

from coldchain.store.arrays import Array, Arrays

RATE, WINDOW, HOP, MELS, FRAMES = 16_000, 400, 160, 80, 3000
LENGTH = 128
TRANSCRIBE = [50258, 50259, 50359, 50363]  # Whisper's prompt: English, without timestamps


def pictures(_: str, seed: int) -> Iterator[Arrays]:
    rng, photographs = np.random.default_rng(seed), load_sample_images().images
    while True:
        for photograph in map(Image.fromarray, photographs):
            side = int(rng.integers(120, photograph.height))
            left, top = (int(rng.integers(length - side)) for length in photograph.size)
            crop = photograph.crop((left, top, left + side, top + side)).resize((224, 224))
            yield {"image": np.asarray(crop, np.float32)[None] / 255}


def paragraphs(repository: str, seed: int) -> Iterator[Arrays]:
    ids = np.array(_tokenizer(repository).encode("\n".join(_prose(seed))).ids, np.int32)
    for start in range(0, len(ids) - LENGTH, LENGTH):
        yield {"tokens": ids[None, start : start + LENGTH]}


def sentences(_: str, seed: int) -> Iterator[Arrays]:
    """For BERT's vocabulary."""
    for text in _prose(seed):
        ids = _tokenizer("sentence-transformers/all-MiniLM-L6-v2").encode(text.partition(". ")[0]).ids
        yield {"tokens": np.array([[token for token in ids if token]], np.int32)}


def masked_sentences(repository: str, seed: int) -> Iterator[Arrays]:
    for call in sentences(repository, seed):
        yield {"input_ids": call["tokens"], "attention_mask": np.ones_like(call["tokens"])}


def speech(repository: str, seed: int) -> Iterator[Arrays]:
    for text in _prose(seed):
        spoken = subprocess.run(
            ["espeak-ng", "--stdout", "--stdin"], input=text.encode(), capture_output=True, check=True
        )
        rate, sound = wavfile.read(io.BytesIO(spoken.stdout))
        words = _tokenizer(repository).encode(f" {text}", add_special_tokens=False).ids[:28]
        features = _log_mel(signal.resample_poly(sound / 2**15, RATE, rate))
        yield {"features": features[None], "tokens": np.array([TRANSCRIBE + words], np.int32)}


def sounds(repository: str, seed: int) -> Iterator[Arrays]:
    return ({"features": call["features"]} for call in speech(repository, seed))


def _prose(seed: int) -> list[str]:
    """Even and odd seeds share no paragraph."""
    found = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    plain = sorted(text for text in found if re.fullmatch(r"[A-Z][\w ,.;:()\u2019'-]{150,450}", text))[seed % 2 :: 2]
    return [plain[at] for at in np.random.default_rng(seed).permutation(len(plain))]


@cache
def _tokenizer(repository: str) -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()


def _log_mel(sound: Array) -> Array:
    padded = np.pad(sound[: FRAMES * HOP], (WINDOW // 2, max(0, FRAMES * HOP - len(sound)) + WINDOW))
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", WINDOW))) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), MELS + 2)  # Slaney's scale: linear up to 1 kHz
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    bank = [np.interp(hertz, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(MELS)]
    logs = np.log10(np.maximum(np.array(bank) @ power.T, 1e-10))
    features: Array = ((np.maximum(logs, logs.max() - 8) + 4) / 4).astype(np.float32)
    return features
