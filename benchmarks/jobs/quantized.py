"""Error at a given size, beside llama.cpp and Google's quantizer, on inputs that no quantizer saw.

llama.cpp's programs have to be on the PATH (conda-forge's `llama.cpp` has them), or its rows are left out.
"""

import os
import re
import shutil
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.bench import PEERS, Bench, Job
from benchmarks.measuring import MB, ROOT, CommandError, measure
from benchmarks.report import Row, cost
from benchmarks.stock.models import Arrays, started
from coldchain.validation import measure as errors

TABLE = "Error at a given size"
EXAMPLES, UNSEEN = {"resnet18": 16, "minilm": 256}, {"resnet18": 16, "minilm": 64}
SENTENCE_TOKENS = 32
RECIPES = [
    ("channel", "min_max_uniform_quantize"),
    ("channel", "OCTAV"),
    ("block", "min_max_uniform_quantize"),
    ("block", "OCTAV"),
    ("block", "GPTQ"),
]
MOST_SLOWDOWN = 1.15
MOST_SECONDS, MOST_MEMORY = 300, 4e9


def answers(folder: Path, calls: Sequence[Arrays]) -> tuple[list[Any], Row]:
    with started("litert") as model:
        model.load(folder)
        got, seconds = [], []
        for call in calls:
            got += model(**call).values()
            seconds.append(model.seconds)
    size = (folder / "model.tflite").stat().st_size
    return got, {"MB": size / MB, "Latency ms": 1000 * statistics.median(seconds)}


def language_model(bench: Bench, megabytes: int, mark: float, llama_type: str) -> Iterator[Row]:
    from safetensors.flax import load_file

    from examples.smollm2 import model, texts

    def row(by: str, got: Sequence[Any]) -> Row:
        found = errors.measure(got, want, "logits")
        return {"table": TABLE, "Model": "SmolLM2-135M", "By": by, "KL": found.kl, "Same top token": found.agreement}

    def in_jax(weights: Any) -> list[Any]:
        return [np.asarray(jax.jit(model.score)(weights, **call)["logits"]) for call in calls]

    overrides = [f"targets.phone.max_size={megabytes}MB", f"publish.to={bench.scratch / 'releases'}"]
    ours = bench.ours(ROOT / "configs" / "smollm2-90mb.yaml", *(f"--set={each}" for each in overrides), server=False)
    saved = load_file(hf_hub_download(texts.REPOSITORY, "model.safetensors"))
    weights, calls = {name: np.asarray(array, np.float32) for name, array in saved.items()}, list(texts.unseen())
    want = in_jax(weights)
    got, figures = answers(bench.released("smollm2-90mb") / "phone", calls)
    result = row("coldchain `fit`", got) | figures | cost(ours)
    yield result | {
        "Mark": mark,
        "Met": result["KL"] <= mark and ours.seconds < MOST_SECONDS and ours.memory < MOST_MEMORY,
    }

    if shutil.which("llama-quantize"):
        files = [
            bench.scratch / "weights.npz",
            hf_hub_download(texts.REPOSITORY, "tokenizer.json"),
            bench.scratch / "text",
        ]
        np.savez(files[0], allow_pickle=False, **weights)
        Path(files[2]).write_text(
            " ".join(texts.tokenizer().decode(call["tokens"][0].tolist()) for call in texts.examples())
        )
        peer = measure(
            [bench.quantizer_python, PEERS / "quantize_gguf.py", *files, bench.scratch, llama_type], os.environ
        )
        file = bench.scratch / f"{llama_type}.gguf"
        got = in_jax(dict(np.load(file.with_suffix(".npz"))))
        yield row(f"llama.cpp {llama_type}, its weights in JAX", got) | {"MB": file.stat().st_size / MB} | cost(peer)


def sentences(count: int, seed: int) -> Arrays:
    """From Python's language reference. Odd and even seeds draw on different ones."""
    from examples.minilm.sentences import tokenize

    prose = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,()-]{30,140}\.", prose)))
    np.random.default_rng(0).shuffle(found)
    rows = tokenize(found)
    return {name: array[seed % 2 :: 2][:count, :SENTENCE_TOKENS] for name, array in rows.items()}


def four_bits(bench: Bench, name: str) -> Iterator[Row]:
    """The peer gets our float file, and the best of its recipes sets the mark."""
    workload = replace(bench.workload(name), inputs=sentences) if name == "minilm" else bench.workload(name)
    calls, want = workload.unseen(UNSEEN[name])

    def released(**targets: dict[str, Any]) -> Path:
        options = {key: {"format": "tflite", **target} for key, target in targets.items()}
        config = workload.config(EXAMPLES[name]) | {"name": "-".join(targets)}
        bench.ours(bench.write_config(config, options), server=False)
        return bench.released(config["name"])

    def row(by: str, folder: Path) -> Row:
        got, figures = answers(folder, calls)
        error = statistics.mean(
            float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(got, want, strict=True)
        )
        return {"table": TABLE, "Model": name, "By": by, "Error": error} | figures

    peers, source = [], released(float={}) / "float" / "model.tflite"
    for recipe in RECIPES:
        (folder := bench.scratch / "-".join(recipe)).mkdir()
        files = [source, workload.examples(EXAMPLES[name]), folder / "model.tflite"]
        try:
            measure([bench.quantizer_python, PEERS / "quantize_tflite.py", *files, "4", *recipe], os.environ)
            peers.append(row(f"litert-quantizer, {recipe[1]} by {recipe[0]}", folder))
        except (CommandError, RuntimeError) as failure:
            print(f"litert-quantizer {recipe}: {str(failure).splitlines()[-1]}", file=sys.stderr)
    yield from peers
    best = min(peers, key=lambda peer: peer["Error"])
    lenient = {"max_error": 10}
    plain = row("coldchain `dynamic`, plain", released(plain={"quantize": "dynamic", **lenient}) / "plain")
    folder = released(
        careful={"quantize": "fit", "max_size": round(plain["MB"] * MB), **lenient},
        fit={"quantize": "fit", "max_size": round(best["MB"] * MB), **lenient},
        int4={"quantize": "int4", "mixed_precision": False, **lenient},
    )
    ours = row("coldchain `fit`", folder / "fit")
    yield ours | {"Mark": best["Error"] / 2, "Met": ours["Error"] <= best["Error"] / 2}
    yield row("coldchain `int4`", folder / "int4")
    careful = row("coldchain `fit`, at that size", folder / "careful")
    yield from (plain, careful | {"Met": careful["Latency ms"] <= MOST_SLOWDOWN * plain["Latency ms"]})


JOBS: dict[str, Job] = {
    "smollm2/90mb": partial(language_model, megabytes=90, mark=0.043, llama_type="IQ4_NL"),
    "smollm2/143mb": partial(language_model, megabytes=143, mark=0.0027, llama_type="Q8_0"),
    "resnet18": partial(four_bits, name="resnet18"),
    "minilm": partial(four_bits, name="minilm"),
}
