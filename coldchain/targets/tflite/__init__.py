"""TFLite: one flatbuffer, written straight from our graph and run by LiteRT."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from coldchain.core.records import Example, Layer, Traced, Verdict
from coldchain.quantization.plan import Plan
from coldchain.targets.base import Description, Format, Runtime, WarehouseImport
from coldchain.targets.tflite.options import INT4_SINCE, TFLiteTarget

if TYPE_CHECKING:
    from coldchain.graph.ir import Model
    from coldchain.quantization.quantizer import Scheme
    from coldchain.quantization.statistics import Statistics
    from coldchain.store.arrays import Arrays
    from coldchain.targets.snippets import Snippet, Usage

MAIN_FILE = "model.tflite"
CPU = "litert"


class TFLite(Format[TFLiteTarget]):
    name = "tflite"
    title = "TFLite"
    main_file = MAIN_FILE
    warehouse = WarehouseImport("TENSORFLOW_LITE", foreign_ops=r"(?!Flex).*[a-z].*|STABLEHLO_.*|.*Sentencepiece.*")
    modes: ClassVar[dict[str, int]] = {"none": 32, "float16": 16, "dynamic": 8, "int8": 8, "int4": 4}
    calibrated_modes = ("int8",)
    runtime_module = "coldchain.targets.tflite.runtime"
    plain_modules = ("targets.tflite.legalizing", "targets.tflite.writing", "targets.tflite.examining")
    options = TFLiteTarget

    def check(self, target: TFLiteTarget, traced: Traced) -> None:
        from coldchain.targets.tflite import backends

        backends.check(target, traced)

    def cannot_resize(self, target: TFLiteTarget) -> str | None:
        return next((backend for backend in target.backends if backend != "cpu"), None)

    def variant(self, target: TFLiteTarget) -> object:
        return target.profile.model_dump(exclude_defaults=True) or None

    def legalize(self, model: Model, target: TFLiteTarget | None = None) -> None:
        from coldchain.targets.tflite.legalizing import legalize

        legalize(model, (target or TFLiteTarget(format="tflite")).profile)

    def usable_modes(self, target: TFLiteTarget) -> dict[str, int]:
        if target.profile.micro:
            return {"int8": 8}
        return {mode: bits for mode, bits in self.modes.items() if bits > 4 or target.profile.oldest >= INT4_SINCE}

    def integer_only(self, target: TFLiteTarget) -> Literal["required", "preferred", "no"]:
        return "required" if target.profile.micro else "preferred" if target.integer_io else "no"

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

        return scheme(model, mode, target.profile.micro, has_blocks=not target.profile.gpu)

    def probed(self, model: Model, target: TFLiteTarget, statistics: Statistics) -> Model:
        from coldchain.targets.tflite import calibrating, writing

        graphs = model.entries.values() if target.quantize not in ("dynamic", "int4") else ()
        everything = target.profile.integers
        probes = statistics.probed(value for graph in graphs for value in calibrating.candidates(graph, everything))
        writing.translate(probes)
        return probes

    def write(self, model: Model, target: TFLiteTarget, plan: Plan, folder: Path) -> list[Layer]:
        from coldchain.targets.tflite.writing import write

        return write(model, plan, folder / MAIN_FILE, target)

    def runtimes(self, target: TFLiteTarget, traced: Traced) -> Sequence[str]:
        from coldchain.targets.tflite import backends

        return backends.runtimes(target)

    def start(self, runtime: str) -> Runtime:
        from coldchain.targets.tflite.runtime import LiteRT

        if runtime == CPU:
            return LiteRT()
        from coldchain.targets.tflite import backends, browser, isolated

        if runtime in browser.ACCELERATORS:
            return browser.LiteRTJS(runtime)
        if runtime.startswith(backends.OLD):
            return isolated.old_runtime(int(runtime.removeprefix(backends.OLD)))
        return isolated.micro()

    def examine(self, folder: Path, target: TFLiteTarget) -> list[Verdict]:
        from coldchain.targets.tflite.examining import examine

        return examine(folder / MAIN_FILE, target)

    def examine_limits(self, folder: Path, calls: Sequence[Example]) -> list[Verdict]:
        from coldchain.targets.tflite import overflow

        return [overflow.check(folder / MAIN_FILE, calls)]

    def most_examples(self, runtime: str, traced: Traced) -> int | None:
        """Rendering in software is far slower than the CPU, which has run them all."""
        return (32 if traced.weight_bytes < 5_000_000 else 4) if runtime == "gpu" else None

    def has_limits(self, target: TFLiteTarget) -> bool:
        return target.profile.float16

    def largest_tensors(self, folder: Path, model: Model, inputs: Arrays) -> list[tuple[str, int]]:
        from coldchain.targets.tflite.memory import largest_tensors

        return largest_tensors(folder / MAIN_FILE, inputs)

    def oldest_runtime(self, folder: Path) -> str:
        from coldchain.targets.tflite.versions import stated

        return f"TensorFlow Lite 2.{stated(folder / MAIN_FILE)}"

    def snippets(self, usage: Usage) -> list[Snippet]:
        from coldchain.targets.tflite.snippets import snippets

        return snippets(usage)

    def files_at(self, path: Path) -> dict[str, Path]:
        for file in sorted(path.glob("*.tflite")) if path.is_dir() else [path]:
            with file.open("rb") as stream:
                if stream.read(8)[4:] == b"TFL3":
                    return {MAIN_FILE: file}
        return {}

    def describe(self, folder: Path) -> Description:
        from coldchain.targets.tflite.describing import describe

        return describe(folder / MAIN_FILE)
