"""What the stages from convert to quantize do inside a worker, from stored inputs to stored results."""

import math
from collections.abc import Sequence
from pathlib import Path

from coldchain.config.schema import Config
from coldchain.core.records import (
    Artifact,
    Choices,
    Converted,
    Layer,
    Optimized,
    Snapshot,
    StoredModel,
    Traced,
)
from coldchain.graph import optimizing, parameters, storage
from coldchain.graph.ir import Model
from coldchain.quantization.plan import Plan, Width
from coldchain.sources.examples.fixing import InputShapes
from coldchain.sources.frontends import frontend_for
from coldchain.store import blobs
from coldchain.store.home import scratch
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS


def convert(config: Config, snapshot: Snapshot, traced: Traced) -> Converted:
    return _taken_apart(frontend_for(config.source).convert(config, snapshot, traced))


def _taken_apart(model: Model) -> Converted:
    weights = parameters.take(model)
    return Converted(program=storage.save(model), weights=storage.save(weights))


def freeze(converted: Converted) -> StoredModel:
    """Returns the program alone."""
    from coldchain.tensorflow import freezing

    program = storage.load(converted.program)
    optimizing.simplify(program)
    bound = parameters.bind(program, storage.load(converted.weights), small="Variable")
    freezing.freeze(program)
    parameters.hide(bound)
    return storage.save(program)


def run_grappler(frozen: StoredModel, shapes: InputShapes | None = None) -> StoredModel:
    """With `shapes`, also until all that follows from them is known: each pass may settle the sizes for the next."""
    from coldchain.tensorflow import grappler

    program = storage.load(frozen)
    for entry, inputs in (shapes or {}).items():
        for name, shape in inputs.items():
            program.entries[entry].inputs[name].inferred_shape = shape
    unknown = math.inf
    while True:
        if shapes:
            optimizing.simplify(program)
        grappler.run(program)
        unsettled = (out.size is None or node.op == "Shape" for node in program.all_nodes() for out in node.outputs)
        before, unknown = unknown, sum(unsettled)
        if not (shapes and 0 < unknown < before):
            break
    return storage.save(program)


def bind(program: StoredModel, weights: StoredModel) -> StoredModel:
    """The program with this model's weights, after the rewrites that every format gains by. Needs no TensorFlow."""
    model = storage.load(program)
    parameters.bind(model, storage.load(weights))
    optimizing.optimize(model)
    return storage.save(model)


def optimized(model: StoredModel) -> StoredModel:
    """The three steps above at once, for callers that keep no cache."""
    converted = _taken_apart(storage.load(model))
    return bind(run_grappler(freeze(converted)), converted.weights)


def legalize(bound: StoredModel, target: Target) -> StoredModel:
    model = storage.load(bound)
    FORMATS[target.format].legalize(model, target)
    return storage.save(model)


def survey(optimized: Optimized, target: Target, plan: Plan, bits: Sequence[int]) -> dict[str, list[Width]]:
    return FORMATS[target.format].survey(storage.load(optimized.model), target, plan, bits)


def write(optimized: Optimized, target: Target, plan: Plan, folder: Path) -> list[Layer]:
    return FORMATS[target.format].write(storage.load(optimized.model), target, plan, folder)


def written(optimized: Optimized, target: Target, choices: Choices, workspace: Path | None = None) -> Artifact:
    with scratch() as folder:
        layers = write(optimized, target, Plan(**choices.model_dump(), workspace=workspace), folder)
        kept = [layer.name for layer in layers if layer.name in choices.bits]
        return Artifact(files=blobs.take_folder(folder), mode=choices.mode, kept=kept, layers=layers, choices=choices)
