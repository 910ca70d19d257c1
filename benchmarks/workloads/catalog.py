"""A workload by name: its function, weights and inputs, in memory and as the files that converters read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.stock.models import Arrays, stacked
from benchmarks.workloads import architectures, models, seeded


@dataclass(frozen=True)
class Workload:
    name: str
    function: Callable[..., Any]
    reference: str  # the function, as FILE.py:NAME
    weights: Callable[[], Any]
    inputs: Callable[[int, int], Arrays]  # for a number of rows and a seed
    folder: Path

    @cached_property
    def checkpoint(self) -> Path:
        path = self.folder / "checkpoint.msgpack"
        if not path.exists():
            draft = path.with_suffix(".draft")
            draft.write_bytes(flax.serialization.msgpack_serialize(self.weights(), in_place=True))
            draft.rename(path)
        return path

    def examples(self, count: int, seed: int = 1) -> Path:
        path = self.folder / f"examples-{count}-{seed}.npz"
        np.savez(path, allow_pickle=False, **self.inputs(count, seed))
        return path

    def unseen(self, count: int) -> tuple[list[Arrays], list[Any]]:
        """Calls that are not among the examples, and JAX's answer to each."""
        rows, function, weights = self.inputs(count, 2), jax.jit(self.function), jax.device_put(self.weights())
        calls = [{name: array[row : row + 1] for name, array in rows.items()} for row in range(count)]
        return calls, [np.asarray(*jax.tree.leaves(function(weights, *call.values()))) for call in calls]

    def config(self, examples: int = 1) -> dict[str, Any]:
        """All but `targets` and `publish`."""
        row = self.inputs(1, 0)
        return {
            "name": self.name,
            "source": {"checkpoint": str(self.checkpoint), "model": self.reference},
            "inputs": {name: {"shape": list(array.shape), "dtype": array.dtype.name} for name, array in row.items()},
            "examples": str(self.examples(examples)),
        }


def workload(name: str, root: Path, seed: int = 0) -> Workload:
    """`seed` chooses the weights of an architecture that has no pretrained ones."""
    folder = root / f"{name}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    return PRETRAINED[name](folder) if name in PRETRAINED else _seeded(name, folder, seed)


def _seeded(name: str, folder: Path, seed: int) -> Workload:
    home = models if name in models.ARCHITECTURES else architectures
    module, shape = home.ARCHITECTURES[name]

    def inputs(count: int, seed: int) -> Arrays:
        if isinstance(module, models.Encoder):
            return {"x": seeded.tokens(count, shape[0], module.vocabulary, seed)}
        return {"x": seeded.images(count, shape, seed)}

    def weights() -> Any:
        return seeded.variables(module, inputs(1, 0)["x"], seed=seed)

    return Workload(name, module.apply, f"{home.__file__}:{name}", weights, inputs, folder)


def _resnet18(folder: Path) -> Workload:
    from examples.resnet18 import model, photos

    def inputs(count: int, seed: int) -> Arrays:
        return stacked(list(photos.crops(count, seed)))

    weights = _from_hub("timm/resnet18.a1_in1k")
    return Workload("resnet18", model.classify, f"{model.__file__}:classify", weights, inputs, folder)


def _minilm(folder: Path) -> Workload:
    from examples.minilm import model, sentences

    def inputs(count: int, seed: int) -> Arrays:
        """Odd and even seeds draw on different sentences. All are padded to the longest."""
        rows = sentences.tokenize([sentence for batch in sentences.BATCHES for sentence in batch])
        return {name: array[(seed + 1) % 2 :: 2][:count] for name, array in rows.items()}

    weights = _from_hub("sentence-transformers/all-MiniLM-L6-v2")
    return Workload("minilm", model.embed, f"{model.__file__}:embed", weights, inputs, folder)


def _smollm2(entry: str, folder: Path) -> Workload:
    """Its inputs are one whole call, as a cache has no axis of rows."""
    from examples.smollm2 import model, texts

    def weights() -> Arrays:
        saved = load_file(hf_hub_download(texts.REPOSITORY, "model.safetensors"))
        return {name: np.asarray(tensor, np.float32) for name, tensor in saved.items()}

    def inputs(count: int, seed: int) -> Arrays:
        tokens = list(texts.unseen())[seed]["tokens"]
        if entry == "prompt":
            return {"tokens": tokens[:, :128]}
        cache = jax.jit(model.prompt)(weights(), tokens[:, :128])
        state = {name: np.asarray(cache[f"new_{name}"]) for name in ("keys", "values")}
        state = {name: array[:, 0] for name, array in state.items()} if entry == "flat_step" else state
        return {"tokens": tokens[:, 128:129], "start": np.array(128, np.int32), **state}

    return Workload(f"smollm2_{entry}", getattr(model, entry), f"{model.__file__}:{entry}", weights, inputs, folder)


def _from_hub(repository: str) -> Callable[[], Arrays]:
    def weights() -> Arrays:
        tensors = load_file(hf_hub_download(repository, "model.safetensors"))
        return {name: tensor for name, tensor in tensors.items() if tensor.dtype == np.float32}

    return weights


PRETRAINED: dict[str, Callable[[Path], Workload]] = {
    "resnet18": _resnet18,
    "minilm": _minilm,
    **{f"smollm2_{entry}": partial(_smollm2, entry) for entry in ("prompt", "step", "flat_step")},
}
