"""Examples for Whisper, spoken by espeak-ng (`apt install espeak-ng`). Recordings would serve your users better."""

import io
import subprocess
import wave
from collections.abc import Iterator
from functools import cache

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly
from tokenizers import CompiledTokenizer, Tokenizer

REPOSITORY = "openai/whisper-tiny"
RATE, WINDOW, HOP, FRAMES, BANDS = 16_000, 400, 160, 3000, 80
PROMPT = [50258, 50259, 50359, 50363]  # start, English, transcribe, no timestamps
SENTENCES = [
    "Please keep the milk cold until it reaches the shop, and call me if the lorry is late again tomorrow morning.",
    "The meeting has moved to half past three.",
]


@cache
def tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def spoken(text: str) -> np.ndarray:
    recording = subprocess.check_output(["espeak-ng", "--stdout", "--stdin", "-s", "140"], input=text.encode())
    with wave.open(io.BytesIO(recording)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        return resample_poly(samples, RATE, file.getframerate())


def log_mel(samples: np.ndarray) -> np.ndarray:
    """[1, frame, band], of up to 30 seconds at 16 kHz."""
    padded = np.pad(np.pad(samples, (0, FRAMES * HOP - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(power @ _bands(), 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)[None]


def recordings() -> Iterator[dict[str, np.ndarray]]:
    return ({"features": log_mel(spoken(sentence))} for sentence in SENTENCES)


def transcripts() -> Iterator[dict[str, np.ndarray]]:
    """Of each recording in turn, token by token."""
    for sentence in SENTENCES:
        words = [token for token in tokenizer().encode(f" {sentence}").ids if token < PROMPT[0] - 1]
        for start, token in enumerate([*PROMPT, *words]):
            yield {"tokens": np.array([[token]]), "start": np.array(start)}


def _bands() -> np.ndarray:
    """Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = [np.interp(hertz, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(BANDS)]
    return np.stack(triangles, 1)
