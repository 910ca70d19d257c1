"""The validate stage: put one target's files through every gate."""

from coldchain.config.target import WarehouseTarget
from coldchain.results import Artifact, Measurement, Optimized, Validated
from coldchain.store import blobs
from coldchain.validation import examining, gates
from coldchain.validation.observing import Observation
from coldchain.validation.trials import Proving


def validate(name: str, proving: Proving, optimized: Optimized, artifact: Artifact) -> Validated:
    crew, target, traced = proving.crew, proving.target, proving.traced
    observations: list[Observation] = []
    with blobs.checkout(artifact.files) as folder:

        def largest_tensors() -> list[tuple[str, int]]:
            example = max(traced.examples, key=lambda example: example.inputs.size)
            return crew.call("plain", examining.largest_tensors, folder, target, optimized.model, example)

        verdicts, oldest_runtime = crew.call(proving.files_worker, examining.examine, folder, target)
        if all(verdict.passed for verdict in verdicts):
            observations = [proving.judge(artifact.files, runtime) for runtime in proving.runtimes]
            verdicts += gates.judge(gates.Evidence(target, artifact, proving.budget, observations, largest_tensors))
        if isinstance(target, WarehouseTarget) and target.bigquery and observations and observations[0].ran:
            memory = observations[0].memory
            verdicts += crew.call(
                proving.files_worker, examining.warehouse_limits, folder, target, traced.signatures, memory
            )
    return Validated(
        name=name,
        format=target.format,
        quantize=target.quantize,
        artifact=artifact,
        max_error=proving.budget.max_error,
        max_kl=target.max_kl,
        measurements=[_measurement(observation) for observation in observations if observation.ran],
        verdicts=verdicts,
        oldest_runtime=oldest_runtime,
        nodes_before=optimized.nodes_before,
        nodes_after=optimized.nodes_after,
    )


def _measurement(observation: Observation) -> Measurement:
    any_held_out = any(score.held_out for score in observation.scores)
    return Measurement(
        runtime=observation.runtime,
        version=observation.version,
        error=observation.error(),
        held_out_error=observation.error(held_out=True) if any_held_out else None,
        load_seconds=observation.load_seconds,
        latency_seconds=observation.latency_seconds,
        memory=observation.memory,
        outputs=observation.outputs(),
        correct=sum(score.correct for score in observation.scores),
        labelled=sum(score.labelled for score in observation.scores),
    )
