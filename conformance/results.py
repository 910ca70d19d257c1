"""What became of each harness in each runtime."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

RUNTIMES = {"wasm": "tfjs", "cpu": "tfjs", "litert": "tflite", "tensorflow": "saved_model"}
OUTCOMES = ("right", "refused", "failed", "wrong")
"""Refused is by name, before anything is written. Failed is any other error, or a crash."""


@dataclass(frozen=True)
class Result:
    harness: str
    runtime: str
    outcome: str
    detail: str = ""


def append(file: Path, results: Iterable[Result]) -> None:
    with file.open("a") as stream:
        stream.writelines(json.dumps(asdict(result)) + "\n" for result in results)


def read(file: Path) -> list[Result]:
    return [Result(**json.loads(line)) for line in file.read_text().splitlines()]


def table(results: Sequence[Result]) -> str:
    counts = Counter((result.runtime, result.outcome) for result in results)
    lines = ["| Format | Runtime | Right | Refused by name | Failed | Wrong | Share right |", "|---" * 7 + "|"]
    for runtime, format in RUNTIMES.items():
        row = [counts[runtime, outcome] for outcome in OUTCOMES]
        if any(row):
            lines.append(f"| `{format}` | {runtime} | {' | '.join(map(str, row))} | {row[0] / sum(row):.1%} |")
    return "\n".join(lines)
