"""A legalized model as `model.json` and shards, without TensorFlow."""

import json
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from coldchain import progress
from coldchain.graph.ir import DEFAULT_ENTRY, Model, Value
from coldchain.quantization import rounding
from coldchain.results import Layer
from coldchain.targets.base import Plan
from coldchain.targets.tfjs import quantizing, scaling, topology
from coldchain.targets.tfjs.reading import ENTRY_POINTS, MAIN_FILE
from coldchain.targets.tfjs.shards import Shards


def write(model: Model, plan: Plan, folder: Path) -> list[Layer]:
    shards = Shards(folder)
    shards.survey(model)
    layers, factors = _store_quantized(model, plan, shards)
    if factors:
        model = scaling.scaled(model, factors)
        shards.survey(model)
    files = _file_names(model.entries)
    documents = {entry: topology.document(model.entries[entry], model.initializer, shards.name) for entry in files}
    for entry, document in documents.items():
        document["convertedBy"] = f"coldchain {version('coldchain')}"
        document["userDefinedMetadata"][ENTRY_POINTS] = files
        document["weightsManifest"] = shards.manifest(entry)
        (folder / files[entry]).write_text(json.dumps(document, separators=(",", ":"), allow_nan=False))
    return layers


def _store_quantized(model: Model, plan: Plan, shards: Shards) -> tuple[list[Layer], dict[Value, quantizing.Factors]]:
    """The layers, and the per-channel factors that the graph still has to apply."""
    weights = rounding.weights(model) if plan.mode != "none" else {}
    distinct = dict.fromkeys(weights.values())
    dense = scaling.dense_layers(model, weights)
    layers, factors = [], {}
    for done, weight in enumerate(distinct):
        progress.say(f"{plan.mode}: weight {done + 1} of {len(distinct)}")
        quantized, layer = quantizing.quantize(weight, plan, "rows too" if weight in dense else "channels")
        layers += [layer] if layer else []
        if quantized:
            shards.store(weight.value, quantized.codes, quantized.quantization)
            if quantized.factors is not None:
                factors[weight] = quantized.factors
    return layers, {value: factors[weight] for value, weight in weights.items() if weight in factors}


def _file_names(entries: Iterable[str]) -> dict[str, str]:
    first, *others = sorted(entries, key=lambda entry: entry != DEFAULT_ENTRY)
    files = {first: MAIN_FILE}
    for entry in others:
        stem = re.sub(r"[^\w-]", "_", entry, flags=re.ASCII)
        while f"{stem}.json".lower() in map(str.lower, files.values()):
            stem += "_"
        files[entry] = f"{stem}.json"
    return files
