"""Write a legalized model in one quantization mode."""

from pathlib import Path

from coldchain.graph.ir import Model
from coldchain.results import Layer
from coldchain.targets.base import Plan
from coldchain.targets.tflite import flatbuffer
from coldchain.targets.tflite.quantizing import Copy, Quantizer


def write(model: Model, plan: Plan, path: Path, integer_io: bool) -> list[Layer]:
    if plan.mode == "none":
        flatbuffer.save(model, path)
        return []
    quantizer = Quantizer(model, plan)
    entries = {name: Copy(quantizer, graph).build(integer_io) for name, graph in model.entries.items()}
    flatbuffer.save(Model(entries, model.initializer), path)
    return list(quantizer.layers.values())
