"""What the stages from convert to quantize do inside a worker, from stored inputs to stored results."""

from collections.abc import Sequence
from pathlib import Path

from coldchain.config.schema import Config
from coldchain.config.target import Target
from coldchain.errors import UnsupportedError
from coldchain.graph import storage
from coldchain.quantization.plan import Plan
from coldchain.results import Example, Layer, Optimized, Snapshot, StoredModel, Traced
from coldchain.sources.frontends import frontend_for
from coldchain.store import blobs
from coldchain.store.home import scratch
from coldchain.targets.registry import FORMATS


def convert(config: Config, snapshot: Snapshot, traced: Traced) -> StoredModel:
    return storage.save(frontend_for(config.source).convert(config, snapshot, traced))


def freeze(converted: StoredModel) -> StoredModel:
    from coldchain.graph import freezing

    model = storage.load(converted)
    freezing.freeze(model)
    return storage.save(model)


def optimize(frozen: StoredModel, format_name: str) -> Optimized:
    from coldchain.graph import optimizing

    model = storage.load(frozen)
    optimizing.optimize(model)
    FORMATS[format_name].legalize(model)
    with scratch() as folder:
        FORMATS[format_name].prepare(model, folder)
        prepared = blobs.take_folder(folder)
    stored = storage.save(model)
    return Optimized(model=stored, prepared=prepared, nodes_before=frozen.nodes, nodes_after=stored.nodes)


def refusals(frozen: StoredModel, format_names: list[str]) -> dict[str, str | None]:
    """Why each format cannot take the model, if it cannot."""
    from coldchain.graph import optimizing

    model = storage.load(frozen)
    optimizing.optimize(model)
    optimized, reasons = storage.save(model), dict.fromkeys(format_names)
    for name in format_names:
        try:
            FORMATS[name].legalize(storage.load(optimized))
        except UnsupportedError as error:
            reasons[name] = str(error)
    return reasons


def calibrate(optimized: Optimized, target: Target, runtime: str, examples: Sequence[Example], workspace: Path) -> None:
    FORMATS[target.format].calibrate(storage.load(optimized.model), runtime, examples, workspace)


def write(optimized: Optimized, target: Target, plan: Plan, folder: Path) -> list[Layer]:
    with blobs.checkout(optimized.prepared) as prepared:
        return FORMATS[target.format].write(storage.load(optimized.model), prepared, target, plan, folder)
