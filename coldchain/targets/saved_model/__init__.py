"""TensorFlow's SavedModel, as one frozen graph that `tf.saved_model.load`, TF Serving and BigQuery all load."""

from __future__ import annotations

import keyword
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Layer, Traced, Verdict
from coldchain.quantization.plan import Plan
from coldchain.targets.base import Description, Format, Runtime, WarehouseImport
from coldchain.targets.options import WarehouseTarget

if TYPE_CHECKING:
    from coldchain.graph.ir import Model
    from coldchain.quantization.quantizer import Scheme
    from coldchain.targets.snippets import Snippet, Usage


class SavedModelTarget(WarehouseTarget):
    format: Literal["saved_model"]
    quantize: Literal["none", "auto", "fit", "float16", "int8"] = "none"
    """How weights are stored. `int8` has a scale per channel. The model computes in float32 either way."""
    weights: Literal["constants", "variables"] = "variables"
    """Where weights of over 8 MB in all lie: in the variables file, or in the graph (up to 128 MB), which takes
    TensorFlow about 18 times their size to load."""


class SavedModel(Format[SavedModelTarget]):
    name = "saved_model"
    title = "SavedModel"
    main_file = "saved_model.pb"
    stands_for_folder = (main_file, "saved_model.pbtxt")
    # A compiled JAX program, calls into Python, and ops of other libraries, which carry a namespace.
    warehouse = WarehouseImport("TENSORFLOW", foreign_ops=r"Xla.*|.*PyFunc.*|.*>.*", limits_memory=True)
    modes: ClassVar[dict[str, int]] = {"int8": 8, "float16": 16, "none": 32}
    runtime_module = "coldchain.targets.saved_model.runtime"
    options = SavedModelTarget

    def check(self, target: SavedModelTarget, traced: Traced) -> None:
        for signature in traced.signatures.values():
            for name in filter(keyword.iskeyword, signature.inputs):
                raise UnsupportedError(
                    f"TensorFlow cannot load a SavedModel with an input called {name!r}, which is a Python keyword. "
                    "Rename it under `inputs`."
                )

    def legalize(self, model: Model, target: SavedModelTarget | None = None) -> None:
        from coldchain.targets.saved_model.legalizing import legalize

        legalize(model)

    def writes_with_tensorflow(self, target: SavedModelTarget) -> bool:
        return True

    def scheme(self, model: Model, target: SavedModelTarget, mode: str) -> Scheme:
        from coldchain.targets.saved_model.weights import scheme

        return scheme(mode)

    def write(self, model: Model, target: SavedModelTarget, plan: Plan, folder: Path) -> list[Layer]:
        from coldchain.targets.saved_model.writing import write

        return write(model, plan, target.weights, folder)

    def runtimes(self, target: SavedModelTarget, traced: Traced) -> list[str]:
        return ["tensorflow"]

    def start(self, runtime: str) -> Runtime:
        from coldchain.targets.saved_model.runtime import TensorFlowRuntime

        return TensorFlowRuntime()

    def examine(self, folder: Path, target: SavedModelTarget) -> list[Verdict]:
        from coldchain.targets.saved_model.examining import examine

        return examine(folder)

    def oldest_runtime(self, folder: Path) -> str:
        from coldchain.targets.saved_model.examining import oldest_runtime

        return oldest_runtime(folder)

    def snippets(self, usage: Usage) -> list[Snippet]:
        from coldchain.targets.snippets import Snippet, render

        return [Snippet("Python", render("saved_model/snippet.jinja", usage))]

    def describe(self, folder: Path) -> Description:
        from coldchain.targets.saved_model.reading import describe

        return describe(folder)
