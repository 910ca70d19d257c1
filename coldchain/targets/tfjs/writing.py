"""A legalized model as `model.json` and shards, without TensorFlow."""

import json
from importlib.metadata import version
from pathlib import Path

from coldchain.core.records import Layer
from coldchain.graph.ir import Model, Value
from coldchain.quantization.plan import Plan
from coldchain.quantization.quantizer import Quantizer, quantizing
from coldchain.store.arrays import Array
from coldchain.targets.tfjs import scaling, topology
from coldchain.targets.tfjs.quantizing import encode, scheme
from coldchain.targets.tfjs.reading import ENTRY_POINTS, file_names
from coldchain.targets.tfjs.shards import Shards


def write(model: Model, plan: Plan, folder: Path) -> list[Layer]:
    shards = Shards(folder)
    with quantizing(model, plan, scheme(plan.mode)) as quantizer:
        quantizer.transform()
        shards.survey(model)
        factors = _store_quantized(quantizer, shards)
    if factors:
        model = scaling.scaled(model, factors)
        shards.survey(model)
    files = file_names(model.entries)
    documents = {entry: topology.document(model.entries[entry], model.initializer, shards.name) for entry in files}
    for entry, document in documents.items():
        document["convertedBy"] = f"coldchain {version('coldchain')}"
        document["userDefinedMetadata"][ENTRY_POINTS] = files
        document["weightsManifest"] = shards.manifest(entry)
        (folder / files[entry]).write_text(json.dumps(document, separators=(",", ":"), allow_nan=False))
    return list(quantizer.layers.values())


def _store_quantized(quantizer: Quantizer, shards: Shards) -> dict[Value, Array]:
    """Returns the per-channel factors that the graph still has to apply."""
    factors = {}
    for weight in dict.fromkeys(quantizer.weights.values()):
        if encoded := encode(quantizer, weight):
            shards.store(weight.value, encoded.codes, encoded.quantization)
            if encoded.factors is not None:
                factors[weight] = encoded.factors
    return {value: factors[weight] for value, weight in quantizer.weights.items() if weight in factors}
