"""TensorFlow.js graph models: `model.json` and its shards."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from coldchain.core.records import Example, Layer, Traced, Verdict
from coldchain.quantization.plan import Plan
from coldchain.targets.base import Description, Format, Runtime
from coldchain.targets.tfjs.options import TFJSTarget

if TYPE_CHECKING:
    from coldchain.graph.ir import Model
    from coldchain.quantization.quantizer import Scheme
    from coldchain.targets.snippets import Snippet, Usage


class TFJS(Format[TFJSTarget]):
    name = "tfjs"
    title = "TF.js"
    main_file = "model.json"
    stands_for_folder = (main_file,)
    modes: ClassVar[dict[str, int]] = {"uint8": 8, "uint16": 16, "float16": 16, "none": 32}
    plain_modules = ("targets.tfjs.legalizing", "targets.tfjs.writing", "targets.tfjs.runtime")
    is_slow = True
    options = TFJSTarget

    def first_use(self) -> Callable[[], object] | None:
        from coldchain.targets.tfjs import packages

        return packages.setup if packages.missing() else None

    def check(self, target: TFJSTarget, traced: Traced) -> None:
        from coldchain.targets.tfjs import preflight

        preflight.check(target, traced)

    def legalize(self, model: Model, target: TFJSTarget | None = None) -> None:
        from coldchain.targets.tfjs import legalizing

        legalizing.legalize(model)

    def unfuse(self, model: Model) -> None:
        from coldchain.targets.tfjs.rewrites import fusing

        fusing.undo(model)

    def scheme(self, model: Model, target: TFJSTarget, mode: str) -> Scheme:
        from coldchain.targets.tfjs.quantizing import scheme

        return scheme(mode, by_channel=target.writer == "coldchain")

    def write(self, model: Model, target: TFJSTarget, plan: Plan, folder: Path) -> list[Layer]:
        from coldchain.targets.tfjs import official, writing

        write = official.write if target.writer == "tensorflowjs" else writing.write
        return write(model, plan, folder)

    def runtimes(self, target: TFJSTarget, traced: Traced) -> Sequence[str]:
        from coldchain.targets.tfjs import preflight

        return preflight.backends(target, traced)

    def start(self, runtime: str) -> Runtime:
        from coldchain.targets.tfjs.runtime import start

        return start(runtime)

    def examine(self, folder: Path, target: TFJSTarget) -> list[Verdict]:
        from coldchain.targets.tfjs import reading

        return reading.examine(folder)

    def has_limits(self, target: TFJSTarget) -> bool:
        return "webgl" in (target.backends or ())

    def examine_limits(self, folder: Path, calls: Sequence[Example]) -> list[Verdict]:
        from coldchain.targets.tfjs import limits

        return [limits.check(folder, calls)]

    def oldest_runtime(self, folder: Path) -> str:
        from coldchain.targets.tfjs import reading

        return reading.oldest_runtime(folder)

    def snippets(self, usage: Usage) -> list[Snippet]:
        from coldchain.targets.snippets import Snippet, render
        from coldchain.targets.tfjs import dtypes, reading

        backend, files = next(iter(usage.runtimes), None), reading.file_names(usage.signatures)
        code = render("tfjs/snippet.jinja", usage, backend=backend, files=files, held=dtypes.narrow)
        return [Snippet("JavaScript", code)]

    def listed_in(self, main_file: bytes) -> list[str]:
        return [name for group in json.loads(main_file).get("weightsManifest", []) for name in group["paths"]]

    def describe(self, folder: Path) -> Description:
        from coldchain.targets.tfjs import reading

        return reading.describe(folder)
