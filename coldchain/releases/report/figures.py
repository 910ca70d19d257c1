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
        changes=_changes(target, before, runtime) if before else {},
    )


def _changes(target: Target, before: Target, runtime: str | None) -> dict[str, Change | None]:
    changes = {
        "size": _change(target.size, before.size, noise=0.005),
        "error": _change(target.error, before.error, noise=0.05),
    }
    # These were measured on another day, perhaps on another machine: for the same bytes, any change is noise.
    if target.files != before.files:
        changes["latency"] = _change(_latency(target, runtime), _latency(before, runtime), noise=0.25)
        changes["memory"] = _change(_memory(target), _memory(before), noise=0.25)
    return changes


def _latency(target: Target, runtime: str | None) -> float | None:
    return next((each.latency_seconds for each in target.measurements if each.runtime == runtime), None)


def _memory(target: Target) -> int | None:
    return max((each.memory for each in target.measurements), default=None)


def _change(now: float | None, before: float | None, noise: float) -> Change | None:
    if now is None or before is None or now == before or not math.isfinite(now + before):
        return None
    if min(now, before) <= 0:
        return Change("down to 0" if now <= 0 else "up from 0", "level")
    growth = now / before - 1
    if abs(growth) < 0.0005:
        return None
    return Change(_ratio_text(now / before), "level" if abs(growth) < noise else "worse" if growth > 0 else "better")


def _ratio_text(ratio: float) -> str:
    if ratio >= 10:
        return f"\N{MULTIPLICATION SIGN}{ratio:,.0f}"
    if ratio <= 0.1:
        return f"\N{DIVISION SIGN}{1 / ratio:,.0f}"
    percent = f"{ratio - 1:+.1%}" if abs(ratio - 1) < 0.1 else f"{ratio - 1:+.0%}"
    return percent.replace("-", "\N{MINUS SIGN}")
