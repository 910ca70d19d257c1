"""The gates that judge how a model ran. Each says what it measured, and on failure the cause and the fix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coldchain.core.records import Artifact, OutputError, Verdict
from coldchain.core.units import size_text
from coldchain.targets.options import Target
from coldchain.validation.budget import Budget
from coldchain.validation.observing import Observation


@dataclass(frozen=True)
class Evidence:
    target: Target
    artifact: Artifact
    budget: Budget
    observations: Sequence[Observation]
    largest_tensors: Callable[[], list[tuple[str, int]]]


def judge(evidence: Evidence) -> list[Verdict]:
    ran = all(observation.ran for observation in evidence.observations)
    gates = (runs, source, error, kl, responds, agreement, accuracy, memory, size, latency) if ran else (runs, size)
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


def source(evidence: Evidence) -> Verdict:
    if fault := evidence.observations[0].source_fault:
        return Verdict(gate="source", passed=False, detail=f"The source model {fault}")
    return Verdict(gate="source", passed=True, detail="The source model gives no NaN, and answers to its input.")


def error(evidence: Evidence) -> Verdict:
    budget = evidence.budget
    outputs = [(seen, output) for seen in evidence.observations for output in seen.outputs()]
    over = [pair for pair in outputs if pair[1].error > budget.error_for(pair[1]) or math.isinf(pair[1].error)]
    if not over:
        within = f", within {budget.max_error:.3g}" if math.isfinite(budget.max_error) else ""
        worst = max((output.error for _, output in outputs), default=0)
        scores = [score for seen in evidence.observations for score in seen.scores]
        excused = max((reading.excused for score in scores for reading in score.readings.values()), default=0)
        beyond = (
            f" That leaves out {excused:.3g}, as rounding moves the source's own answers as far." if excused else ""
        )
        steps = max((score.steps for score in scores), default=0)
        rolled = f", over {steps + 1} steps on its own state" if steps else ""
        return Verdict(gate="error", passed=True, detail=f"{worst:.3g}{within}{rolled}.{beyond}")
    observation, output = max(over, key=lambda pair: pair[1].error)
    readings = {each.example: each.readings[output.output] for each in observation.scores if each.entry == output.entry}
    example = max(readings, key=lambda number: readings[number].error)
    limit = f"over max_error of {budget.error_for(output):.3g}"
    if output.meaning == "ids":
        what = (
            f"has {1 - (output.agreement or 0):.2%} other ids than the source, an error of {output.error:.3g}, {limit}"
        )
    else:
        what = f"has an error of {output.error:.3g} of what it varies by, {limit}"
    where = f"In {observation.runtime}, output `{output.output}` of {output.entry} on example {example}"
    if steps := next(each.steps for each in observation.scores if each.example == example):
        where += f", after {steps} steps on its own state," if steps > 1 else ", after one step,"
    detail = f"{where} {readings[example].problem or what}. {_precision_advice(evidence, output, 'max_error')}"
    return Verdict(gate="error", passed=False, detail=detail)


def kl(evidence: Evidence) -> Verdict | None:
    budget = evidence.budget
    outputs = [(seen, output) for seen in evidence.observations for output in seen.judged_outputs()]
    judged = [pair for pair in outputs if pair[1].kl is not None and math.isfinite(budget.kl_for(pair[1]))]
    if not judged:
        if evidence.target.max_kl is None or any(math.isinf(output.error) for _, output in outputs):
            return None
        detail = "max_kl needs an output of logits or probabilities. Name one in `meanings`, or set max_error instead."
        return Verdict(gate="kl", passed=False, detail=detail)
    observation, output = max(judged, key=lambda pair: pair[1].kl or 0)
    if (output.kl or 0) <= budget.max_kl:
        return Verdict(gate="kl", passed=True, detail=f"{output.kl:.3g} nats, within {budget.max_kl:.3g}.")
    detail = (
        f"In {observation.runtime}, output `{output.output}` of {output.entry} has a mean KL divergence of "
        f"{output.kl:.3g} nats, over max_kl of {budget.max_kl:.3g}. {_precision_advice(evidence, output, 'max_kl')}"
    )
    return Verdict(gate="kl", passed=False, detail=detail)


def _precision_advice(evidence: Evidence, output: OutputError, option: str) -> str:
    meaning = "" if output.meaning == "values" else f" It was judged as {output.meaning}; `meanings` can say otherwise."
    if evidence.artifact.mode == "none":
        return (
            "Look for steps where rounding decides (a tie, a difference of large numbers) and for code that "
            f"depends on a dynamic size. Raise {option} if this much is harmless.{meaning}"
        )
    layers = sorted(evidence.artifact.layers, key=lambda layer: -layer.error)[:3]
    blame = f"Most error comes from {', '.join(layer.name for layer in layers)}. " if layers else ""
    if getattr(evidence.target, "integer_io", False):
        edges = "With integer_io, all of an input or output shares 256 levels: scale or split it, or turn that off. "
        blame = " ".join([*evidence.artifact.notes, edges]) if evidence.artifact.notes else blame + edges
    return f"{blame}Choose a `quantize` mode with more bits, or `auto`, or raise {option}.{meaning}"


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
    observation = max(evidence.observations, key=lambda observation: (observation.is_arena, observation.memory))
    used = f"Loading and running it in {observation.runtime} takes {size_text(observation.memory)}"
    if observation.is_arena:
        used = f"In {observation.runtime} it needs an arena of {observation.memory:,} bytes"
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
        f"The files take {size_text(total)}, {size_text(total - limit)} over max_size of {size_text(limit)}. "
        f"{largest}Choose a `quantize` mode with fewer bits, or raise max_size."
    )
    return Verdict(gate="size", passed=False, detail=detail)


def latency(evidence: Evidence) -> Verdict | None:
    timed = [observation for observation in evidence.observations if observation.runtime == "browser"]
    observation, limit = (timed or evidence.observations)[0], evidence.target.max_latency
    if limit is None:
        return None
    took = f"A call takes {observation.latency_seconds * 1e3:.3g} ms in {observation.runtime}"
    if observation.latency_seconds <= limit:
        return Verdict(gate="latency", passed=True, detail=f"{took}, within {limit * 1e3:.3g} ms.")
    fix = "Try another `quantize` mode or smaller inputs, or raise max_latency."
    return Verdict(gate="latency", passed=False, detail=f"{took}, over max_latency of {limit * 1e3:.3g} ms. {fix}")


def _share(evidence: Evidence, gate: str, least: float | None, hits: str, among: str, truth: str) -> Verdict | None:
    whole = [seen for seen in evidence.observations if len(seen.scores) == len(evidence.observations[0].scores)]
    total = min(sum(getattr(score, among) for score in seen.scores) for seen in whole)
    if least is None and not (total and gate == "accuracy"):
        return None
    if not total:
        detail = f"min_{gate} needs an output of ids, or with classes on its last axis, and {truth} for each row of it."
        return Verdict(gate=gate, passed=False, detail=detail)
    count = min(sum(getattr(score, hits) for score in seen.scores) for seen in whole)
    measured = f"The top class is {truth} on {count} of {total} rows ({count / total:.1%})"
    if least is None or count / total >= least:
        return Verdict(gate=gate, passed=True, detail=f"{measured}.")
    fix = f"Check the checkpoint, choose a `quantize` mode with more bits, or lower min_{gate}."
    return Verdict(gate=gate, passed=False, detail=f"{measured}, under min_{gate} of {least:.1%}. {fix}")


def _memory_advice(evidence: Evidence) -> str:
    tensors = "".join(f"\n  {size_text(size):>9}  {what}" for what, size in evidence.largest_tensors()[:5])
    return (
        f"Use smaller inputs or raise max_memory. The files take {size_text(evidence.artifact.size)}, "
        f"and the largest tensors alive at the peak are:{tensors}"
    )
