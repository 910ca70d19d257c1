"""Write a legalized model in one quantization mode."""

from pathlib import Path

from coldchain.core.records import Layer
from coldchain.graph import rewriting
from coldchain.graph.ir import Graph, Model
from coldchain.quantization.plan import Plan
from coldchain.quantization.quantizer import quantizing
from coldchain.targets.tflite import flatbuffer
from coldchain.targets.tflite.quantizing import IntegerCopy
from coldchain.targets.tflite.rewrites import translating
from coldchain.targets.tflite.weights import OPERATORS, Copy


def write(model: Model, plan: Plan, path: Path, integer_io: bool) -> list[Layer]:
    if plan.mode == "none":
        flatbuffer.save(model, path)
        return []
    with quantizing(model, plan, OPERATORS) as quantizer:

        def copy(graph: Graph) -> Copy:
            return IntegerCopy(quantizer, graph, integer_io) if plan.mode == "int8" else Copy(quantizer, graph)

        if plan.calibrated and plan.mode != "float16":  # an input with a calibrated range is better left in integers
            copies = map(copy, model.entries.values() if plan.mode == "int8" else ())
            quantizer.balance({value for each in copies if isinstance(each, IntegerCopy) for value in each.steady()})
            translate(model)
        entries = {name: copy(graph).build() for name, graph in model.entries.items()}
        flatbuffer.save(Model(entries, model.initializer), path)
    return list(quantizer.layers.values())


def translate(model: Model) -> None:
    rewriting.apply(model, translating.REWRITES)
