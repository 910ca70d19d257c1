"""The headline figures of each target, and how they changed from the previous release."""

import math
from dataclasses import dataclass
from typing import Literal

from coldchain.releases.manifest import Manifest, Target
from coldchain.targets.registry import FORMATS


@dataclass(frozen=True)
class Change:
    text: str
    tone: Literal["better", "worse", "level"]


@dataclass(frozen=True)
class Row:
    name: str
    title: str  # of its format
    target: Target
    before: Target | None  # the target of the same name in the previous release
    shrink: float | None  # the source's weights over the target's size
    latency: float | None  # in the first runtime
    memory: int | None  # the most in any runtime
    changes: dict[str, Change | None]


def rows(manifest: Manifest, previous: Manifest | None) -> list[Row]:
    earlier = previous.targets if previous else {}
    return [_row(name, target, earlier.get(name), manifest) for name, target in manifest.targets.items()]


def share(part: float | None, whole: float) -> float:
    """The length of a bar, in percent."""
    if not part:
        return 0
    return round(100 * part / whole, 1) if part < whole else 100


def _row(name: str, target: Target, before: Target | None, manifest: Manifest) -> Row:
    runtime = target.measurements[0].runtime if target.measurements else None
    weights = manifest.source.weight_bytes
    return Row(
        name=name,
        title=FORMATS[target.format].title,
        target=target,
        before=before,
        shrink=weights / target.size if weights and target.size else None,
        latency=_latency(target, runtime),
        memory=_memory(target),
        changes={
            "size": _change(target.size, before.size if before else None, noise=0.005),
            "error": _change(target.error, before.error if before else None, noise=0.05),
            # These two were measured on another day, perhaps on another machine.
            "latency": _change(_latency(target, runtime), _latency(before, runtime) if before else None, noise=0.25),
            "memory": _change(_memory(target), _memory(before) if before else None, noise=0.25),
        },
    )


def _latency(target: Target, runtime: str | None) -> float | None:
    return next((each.latency_seconds for each in target.measurements if each.runtime == runtime), None)


def _memory(target: Target) -> int | None:
    return max((each.memory for each in target.measurements), default=None)


def _change(now: float | None, before: float | None, noise: float) -> Change | None:
    if now is None or before is None or now == before or not math.isfinite(now + before):
        return None
    if before <= 0:
        return Change("up from 0", "level")
    growth = now / before - 1
    if abs(growth) < 0.0005:
        return None
    percent = f"{growth:+.1%}" if abs(growth) < 0.1 else f"{growth:+.0%}"
    text = f"\N{MULTIPLICATION SIGN}{growth + 1:,.0f}" if growth >= 9 else percent
    tone: Literal["better", "worse", "level"] = "level" if abs(growth) < noise else "worse" if growth > 0 else "better"
    return Change(text.replace("-", "\N{MINUS SIGN}"), tone)
