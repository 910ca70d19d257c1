"""Write a legalized model in one quantization mode."""

from pathlib import Path

from coldchain.core.records import Layer
from coldchain.graph import rewriting
from coldchain.graph.ir import Graph, Model, Value
from coldchain.quantization.plan import Plan
from coldchain.quantization.quantizer import Quantizer, Scheme, quantizing
from coldchain.targets.tflite import flatbuffer, hazards
from coldchain.targets.tflite.finishing import finished
from coldchain.targets.tflite.integers import IntegerOnlyCopy
from coldchain.targets.tflite.options import TFLiteTarget
from coldchain.targets.tflite.quantizing import IntegerCopy
from coldchain.targets.tflite.rewrites import translating
from coldchain.targets.tflite.versions import INT16_SINCE
from coldchain.targets.tflite.weights import OPERATORS, Copy, ladder


def write(model: Model, plan: Plan, path: Path, target: TFLiteTarget) -> list[Layer]:
    profile = target.profile
    integer_only = plan.mode == "int8" and (plan.integer_only or profile.micro)

    def copy(quantizer: Quantizer, graph: Graph) -> Copy:
        if integer_only:
            return IntegerOnlyCopy(quantizer, graph, target.integer_io, profile.oldest >= INT16_SINCE)
        return IntegerCopy(quantizer, graph, target.integer_io) if plan.mode == "int8" else Copy(quantizer, graph)

    if plan.mode == "none":
        flatbuffer.save(finished(model, profile), path)
        return []
    with quantizing(model, plan, scheme(model, plan.mode, integer_only, not profile.gpu)) as quantizer:
        quantizer.transform()
        if plan.effort:
            translate(model)
        entries = {name: copy(quantizer, graph).build() for name, graph in model.entries.items()}
        flatbuffer.save(finished(Model(entries, model.initializer), profile), path)
    return list(quantizer.layers.values())


def scheme(model: Model, mode: str, integer_only: bool, has_blocks: bool) -> Scheme:
    graphs = (
        [graph for root in model.entries.values() for graph in root.graphs()] if mode not in ("none", "float16") else []
    )
    masks = {value for graph in graphs for value in hazards.masks(graph)}

    def spared(quantizer: Quantizer) -> set[Value]:
        """An input with a calibrated range is better left in integers."""
        if integer_only:
            return {value for node in model.all_nodes() for value in node.outputs}
        integers = model.entries.values() if mode == "int8" else ()
        return masks.union(*(IntegerCopy(quantizer, graph, False).steady() for graph in integers))

    bits = {"int4": 4, "float16": 16, "none": 32}.get(mode, 8)
    return Scheme(bits, lambda weight: ladder(weight, masks, has_blocks), OPERATORS, spared=spared)


def translate(model: Model) -> None:
    rewriting.apply(model, translating.REWRITES)
