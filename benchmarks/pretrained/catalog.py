"""Each model's weights, function and inputs."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.pretrained import inputs
from coldchain.store.arrays import Arrays

MODELS = Path(__file__).with_name("models.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


class Pretrained(NamedTuple):
    repository: str
    function: str
    calls: Callable[[str, int], Iterator[Arrays]]
    examples: int
    longest: int | None = None  # of its tokens

    def some(self, count: int, seed: int) -> list[Arrays]:
        return list(islice(self.calls(self.repository, seed), count))

    def config(self, name: str, folder: Path) -> dict[str, Any]:
        """All but `targets` and `publish`."""
        calls = self.some(self.examples, seed=0)
        files = [folder / f"{name}-{number}.npz" for number in range(len(calls))]
        for file, call in zip(files, calls, strict=True):
            np.savez(file, allow_pickle=False, **call)
        return {
            "name": name,
            "source": {"checkpoint": f"hf://{self.repository}/model.safetensors", "model": self.function},
            "inputs": {
                key: {"shape": [1, "length"] if array.dtype.kind == "i" else array.shape, "dtype": array.dtype.name}
                for key, array in calls[0].items()
            },
            "constraints": [f"length <= {self.longest}"] if self.longest else [],
            "examples": list(map(str, files)),
        }


CATALOG = {
    "minilm": Pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", f"{EXAMPLES}/minilm/model.py:embed", inputs.masked_sentences, 32, 512
    ),
    "distilbert": Pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", f"{MODELS}:distilbert", inputs.sentences, 32, 512
    ),
    "dinov2": Pretrained("facebook/dinov2-small", f"{MODELS}:dinov2", inputs.pictures, 8),
    "vit": Pretrained("google/vit-base-patch16-224", f"{MODELS}:vit", inputs.pictures, 8),
    "whisper": Pretrained("openai/whisper-tiny", f"{MODELS}:whisper", inputs.speech, 8, 448),
    "gpt2": Pretrained("openai-community/gpt2", f"{MODELS}:gpt2", inputs.paragraphs, 16, 1024),
}
