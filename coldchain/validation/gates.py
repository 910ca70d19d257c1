"""The gates that judge how a model ran. Each says what it measured, and on failure the cause and the fix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coldchain.config.target import Target
from coldchain.results import Artifact, Reference, Verdict
from coldchain.targets.registry import FORMATS
from coldchain.units import size_text
from coldchain.validation.observing import Observation

DEFAULT_MAX_ERROR = {32: 1e-4, 16: 1e-2, 8: 5e-2}


def error_budget(target: Target, reference: Reference) -> float:
    bits = 8 if target.quantize == "auto" else FORMATS[target.format].modes.get(target.quantize, 32)
    return target.max_error or DEFAULT_MAX_ERROR[bits] + reference.own_error


@dataclass(frozen=True)
class Evidence:
    target: Target
    artifact: Artifact
    budget: float
    observations: Sequence[Observation]
    largest_tensors: Callable[[], list[tuple[str, int]]]


def judge(evidence: Evidence) -> list[Verdict]:
    ran = all(observation.ran for observation in evidence.observations)
    gates = (runs, error, responds, agreement, accuracy, memory, size, latency) if ran else (runs, size)
    return [verdict for gate in gates if (verdict := gate(evidence))]


def runs(evidence: Evidence) -> Verdict:
    for observation in evidence.observations:
        if observation.stopped_at_memory:
            stopped = f"It was stopped in {observation.runtime} at {size_text(observation.stopped_at_memory)} of memory"
            budget = f", over max_memory of {size_text(limit)}" if (limit := evidence.target.max_memory) else ""
            return Verdict(gate="memory", passed=False, detail=f"{stopped}{budget}. {_memory_advice(evidence)}")
        if observation.failure:
            return Verdict(gate="runs", passed=False, detail=f"In {observation.runtime}: {observation.failure}")
    runtimes = " and ".join(observation.runtime for observation in evidence.observations)
    return Verdict(gate="runs", passed=True, detail=f"Loads and runs in {runtimes}.")


def error(evidence: Evidence) -> Verdict:
    observation = max(evidence.observations, key=Observation.error)
    worst = max(observation.scores, key=lambda score: score.error)
    where = f"In {observation.runtime}, output `{worst.output}` of {worst.entry} on example {worst.example}"
    if worst.error <= evidence.budget:
        return Verdict(gate="error", passed=True, detail=f"{worst.error:.3g}, within {evidence.budget:.3g}.")
    what = worst.problem or f"has an error of {worst.error:.3g}, over max_error of {evidence.budget:.3g}"
    if evidence.artifact.mode == "none":
        fix = (
            "Look for steps where rounding decides (a tie, a gradient through a ReLU, a difference of large numbers) "
            "and for code that depends on a dynamic size. Raise max_error if this much is harmless."
        )
    else:
        layers = sorted(evidence.artifact.layers, key=lambda layer: -layer.error)[:3]
        blame = f"Most error comes from {', '.join(layer.name for layer in layers)}. " if layers else ""
        fix = f"{blame}Choose a `quantize` mode with more bits, or `auto`, or raise max_error."
    return Verdict(gate="error", passed=False, detail=f"{where} {what}. {fix}")


def responds(evidence: Evidence) -> Verdict:
    for observation in evidence.observations:
        if observation.dead_outputs:
            outputs = ", ".join(f"`{name}`" for name in observation.dead_outputs)
            detail = (
                f"In {observation.runtime}, {outputs} ignores the input (it is constant, or all zeros) where the "
                "source model's does not. No max_error allows that: choose a `quantize` mode with more bits."
            )
            return Verdict(gate="responds", passed=False, detail=detail)
    return Verdict(gate="responds", passed=True, detail="Outputs change with the input where the source model's do.")


def agreement(evidence: Evidence) -> Verdict | None:
    return _share(evidence, "agreement", evidence.target.min_agreement, "agreeing", "rows", "the source model's")


def accuracy(evidence: Evidence) -> Verdict | None:
    return _share(evidence, "accuracy", evidence.target.min_accuracy, "correct", "labelled", "the label")


def memory(evidence: Evidence) -> Verdict:
    observation = max(evidence.observations, key=lambda observation: observation.memory)
    used = f"Loading and running it in {observation.runtime} takes {size_text(observation.memory)}"
    limit = evidence.target.max_memory
    if limit is None or observation.memory <= limit:
        return Verdict(gate="memory", passed=True, detail=f"{used}{f', within {size_text(limit)}' if limit else ''}.")
    detail = f"{used}, over max_memory of {size_text(limit)}. {_memory_advice(evidence)}"
    return Verdict(gate="memory", passed=False, detail=detail)


def size(evidence: Evidence) -> Verdict | None:
    total, limit = evidence.artifact.size, evidence.target.max_size
    if limit is None:
        return None
    if total <= limit:
        return Verdict(gate="size", passed=True, detail=f"{size_text(total)}, within {size_text(limit)}.")
    layers = sorted(evidence.artifact.layers, key=lambda layer: -layer.size)[:3]
    largest = f"The largest layers are {', '.join(layer.name for layer in layers)}. " if layers else ""
    detail = (
        f"The files take {size_text(total)}, over max_size of {size_text(limit)}. "
        f"{largest}Choose a `quantize` mode with fewer bits, or raise max_size."
    )
    return Verdict(gate="size", passed=False, detail=detail)


def latency(evidence: Evidence) -> Verdict | None:
    observation, limit = evidence.observations[0], evidence.target.max_latency
    if limit is None:
        return None
    took = f"A call takes {observation.latency_seconds * 1e3:.3g} ms in {observation.runtime}"
    if observation.latency_seconds <= limit:
        return Verdict(gate="latency", passed=True, detail=f"{took}, within {limit * 1e3:.3g} ms.")
    fix = "Try another `quantize` mode or smaller inputs, or raise max_latency."
    return Verdict(gate="latency", passed=False, detail=f"{took}, over max_latency of {limit * 1e3:.3g} ms. {fix}")


def _share(evidence: Evidence, gate: str, least: float | None, hits: str, among: str, truth: str) -> Verdict | None:
    if least is None:
        return None
    total = min(sum(getattr(score, among) for score in seen.scores) for seen in evidence.observations)
    if not total:
        detail = f"min_{gate} needs a float output with classes on its last axis, and {truth} for each row of it."
        return Verdict(gate=gate, passed=False, detail=detail)
    count = min(sum(getattr(score, hits) for score in seen.scores) for seen in evidence.observations)
    measured = f"The top class is {truth} on {count} of {total} rows ({count / total:.1%})"
    if count / total >= least:
        return Verdict(gate=gate, passed=True, detail=f"{measured}.")
    fix = f"Check the checkpoint, choose a `quantize` mode with more bits, or lower min_{gate}."
    return Verdict(gate=gate, passed=False, detail=f"{measured}, under min_{gate} of {least:.1%}. {fix}")


def _memory_advice(evidence: Evidence) -> str:
    tensors = "".join(f"\n  {size_text(size):>9}  {what}" for what, size in evidence.largest_tensors()[:5])
    return (
        f"Use smaller inputs or raise max_memory. The files take {size_text(evidence.artifact.size)}, "
        f"and the largest tensors alive at the peak are:{tensors}"
    )
