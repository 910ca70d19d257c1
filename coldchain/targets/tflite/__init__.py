"""TFLite: one flatbuffer, written straight from our graph and run by LiteRT."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import model_validator

from coldchain.core.records import Layer, Signature, Traced, Verdict
from coldchain.quantization.plan import Plan
from coldchain.targets.base import Description, Format, Runtime
from coldchain.targets.options import WarehouseTarget

if TYPE_CHECKING:
    from coldchain.graph.ir import Model
    from coldchain.quantization.quantizer import Scheme
    from coldchain.quantization.statistics import Statistics
    from coldchain.store.arrays import Arrays

MAIN_FILE = "model.tflite"


class TFLiteTarget(WarehouseTarget):
    format: Literal["tflite"]
    quantize: Literal["none", "auto", "fit", "float16", "dynamic", "int8", "int4"] = "none"
    """`float16`, `dynamic` and `int4` shrink the weights; `int8` also calibrates activations on the examples."""
    integer_io: bool = False
    """With `int8`, take and return int8 tensors in place of float32 ones. Their scales are in the model."""

    @model_validator(mode="after")
    def _integer_io_needs_int8(self) -> Self:
        if self.integer_io and self.quantize != "int8":
            raise ValueError("integer_io needs `quantize: int8`")
        return self


class TFLite(Format[TFLiteTarget]):
    name = "tflite"
    title = "TFLite"
    main_file = MAIN_FILE
    modes: ClassVar[dict[str, int]] = {"none": 32, "float16": 16, "dynamic": 8, "int8": 8, "int4": 4}
    calibrated_modes = ("int8",)
    runtime_module = "coldchain.targets.tflite.runtime"
    options = TFLiteTarget

    def legalize(self, model: Model) -> None:
        from coldchain.targets.tflite.legalizing import legalize

        legalize(model)

    def relaxations(self, target: TFLiteTarget, mode: str) -> Sequence[int]:
        if "dynamic" not in self.usable_modes(target):
            return ()
        return {"int8": (1, 2), "dynamic": (2,)}.get(mode, ())

    def noised(self, model: Model, names: Sequence[str]) -> Model:
        from coldchain.quantization import noising, weights
        from coldchain.targets.tflite import writing
        from coldchain.targets.tflite.weights import OPERATORS

        noisy = noising.noised(model, weights.find(model, OPERATORS), OPERATORS, names)
        writing.translate(noisy)
        return noisy

    def scheme(self, model: Model, target: TFLiteTarget, mode: str) -> Scheme:
        from coldchain.targets.tflite.writing import scheme

        return scheme(model, mode)

    def probed(self, model: Model, target: TFLiteTarget, statistics: Statistics) -> Model:
        from coldchain.targets.tflite import calibrating, writing

        graphs = model.entries.values() if target.quantize not in ("dynamic", "int4") else ()
        probes = statistics.probed(value for graph in graphs for value in calibrating.candidates(graph))
        writing.translate(probes)
        return probes

    def write(self, model: Model, target: TFLiteTarget, plan: Plan, folder: Path) -> list[Layer]:
        from coldchain.targets.tflite.writing import write

        return write(model, plan, folder / MAIN_FILE, target.integer_io)

    def runtimes(self, target: TFLiteTarget, traced: Traced) -> Sequence[str]:
        return ["litert"]

    def start(self, runtime: str) -> Runtime:
        from coldchain.targets.tflite.runtime import LiteRT

        return LiteRT()

    def examine(self, folder: Path, target: TFLiteTarget) -> list[Verdict]:
        from coldchain.targets.tflite.examining import examine

        return examine(folder / MAIN_FILE)

    def largest_tensors(self, folder: Path, model: Model, inputs: Arrays) -> list[tuple[str, int]]:
        from coldchain.targets.tflite.memory import largest_tensors

        return largest_tensors(folder / MAIN_FILE, inputs)

    def oldest_runtime(self, folder: Path) -> str:
        from coldchain.targets.tflite.versions import oldest_runtime

        return oldest_runtime(folder / MAIN_FILE)

    def snippet(self, url: str, signatures: dict[str, Signature]) -> str:
        from coldchain.targets.tflite.snippets import snippet

        return snippet(f"{url}/{MAIN_FILE}", signatures)

    def describe(self, folder: Path) -> Description:
        from coldchain.targets.tflite.describing import describe

        return describe(folder / MAIN_FILE)
