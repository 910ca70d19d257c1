"""`coldchain inspect`."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from coldchain.core.records import TensorSpec
    from coldchain.pipeline.inspection import Inspection
    from coldchain.releases.manifest import Manifest

MOST_ROWS = 150
WIDTH = 110


def inspect(
    url: Annotated[str, typer.Argument(help="A path or fsspec URL.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every tensor.")] = False,
) -> None:
    """Describe a checkpoint, a SavedModel, a Keras, TFLite or TF.js model, or a release."""
    from coldchain.pipeline import inspection

    found = inspection.inspect(url)
    print(found.model_dump_json(indent=2, exclude_defaults=True) if as_json else "\n".join(lines(found)))


def lines(found: "Inspection") -> Iterator[str]:
    from coldchain.core.units import size_text

    yield f"{found.kind[0].upper()}{found.kind[1:]}, {size_text(found.size)}"
    if found.release:
        yield from _release(found.release)
    if found.tensors:
        yield from _section("Tensors", _tree(found.tensors))
    for name, signature in found.signatures.items():
        sides = {"input": signature.inputs, "output": signature.outputs}
        rows = [(side, key, _type(spec)) for side, specs in sides.items() for key, spec in specs.items()]
        yield from _section(f"Signature {name}", rows)
    if found.weight_bytes:
        by_size = sorted(found.weight_bytes.items(), key=lambda item: -item[1])
        yield from _section("Weights by stored type", [(dtype, size_text(size)) for dtype, size in by_size])
    if found.ops:
        by_count = sorted(found.ops.items(), key=lambda item: (-item[1], item[0]))
        listed = ", ".join(f"{op}:{count}" for op, count in by_count)
        yield from _section(f"Ops ({sum(found.ops.values()):,})", [(line,) for line in textwrap.wrap(listed, WIDTH)])
    if found.obstacles:
        reasons_by_target = [
            ("" if at else target, line)
            for target, reasons in found.obstacles.items()
            for at, line in enumerate(_wrapped(reasons) or ["nothing found"])
        ]
        yield from _section("In the way of each target", reasons_by_target)
    if found.tensors:
        yield "\nA checkpoint holds no ops. `coldchain check CONFIG` tries it with its model."


def _release(manifest: "Manifest") -> Iterator[str]:
    from coldchain.core.units import error_text, size_text

    yield f"{manifest.name} {manifest.release}, made {manifest.created:%Y-%m-%d %H:%M} from {manifest.source.url}"
    rows = [("target", "format", "quantized", "size", "error", "needs", "gates")]
    for name, target in manifest.targets.items():
        mode = f"{target.mode}, {len(target.kept_layers)} layers kept" if target.kept_layers else target.mode
        error = error_text(target.error, "")
        failed = ", ".join(gate.gate for gate in target.gates if not gate.passed)
        verdict = f"failed {failed}" if failed else "passed"
        rows.append((name, target.format, mode, size_text(target.size), error, target.oldest_runtime, verdict))
    yield from _section("Targets (inspect a target's folder for its ops)", rows)


def _tree(tensors: dict[str, "TensorSpec"]) -> list[tuple[str, str]]:
    """Every tensor, or else the deepest level of the tree that fits on a few screens."""
    paths = {name: name.replace(".", "/").split("/") for name in tensors}

    def groups(depth: int) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, path in paths.items():
            found.setdefault(name[: len("/".join(path[:depth]))], []).append(name)
        return found

    def summary(names: list[str]) -> str:
        numbers = sum(math.prod(map(int, tensors[name].shape or ())) for name in names)
        return f"{len(names)} tensors, {numbers:,} numbers"

    levels = (groups(depth) for depth in range(max(map(len, paths.values())), 0, -1))
    level = next((level for level in levels if len(level) <= MOST_ROWS), groups(1))
    return [
        (key, summary(names)) if names[1:] else (names[0], _type(tensors[names[0]])) for key, names in level.items()
    ]


def _type(spec: "TensorSpec") -> str:
    if spec.shape is None:
        return f"{spec.dtype} of any shape"
    return f"{spec.dtype} [{', '.join(str(size) or 'any' for size in spec.shape)}]"


def _wrapped(reasons: list[str]) -> list[str]:
    return [line for reason in reasons for part in reason.splitlines() for line in textwrap.wrap(part, WIDTH - 16)]


def _section(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"\n{title}"
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
