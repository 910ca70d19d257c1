"""The validate stage: put one target's files through every gate."""

from coldchain.core.records import Artifact, Measurement, Optimized, Validated
from coldchain.store import blobs
from coldchain.targets.options import WarehouseTarget
from coldchain.validation import bigquery_limits, examining, gates
from coldchain.validation.observing import Observation
from coldchain.validation.trials import TargetTester


def validate(name: str, tester: TargetTester, optimized: Optimized, artifact: Artifact) -> Validated:
    pool, target, traced = tester.pool, tester.target, tester.traced
    observations: list[Observation] = []
    with blobs.checkout(artifact.files) as folder:

        def largest_tensors() -> list[tuple[str, int]]:
            example = max(traced.examples, key=lambda example: example.inputs.size)
            return pool.call("plain", examining.largest_tensors, folder, target, optimized.model, example)

        verdicts, oldest_runtime = pool.call(tester.files_worker, examining.examine, folder, target)
        if all(verdict.passed for verdict in verdicts):
            observations = [tester.judge(artifact.files, runtime) for runtime in tester.runtimes]
            verdicts += gates.judge(gates.Evidence(target, artifact, tester.budget, observations, largest_tensors))
        if tester.format.has_limits(target) and observations and observations[0].ran:
            verdicts += pool.call("plain", tester.format.examine_limits, folder, traced.examples)
        if isinstance(target, WarehouseTarget) and target.bigquery and observations and observations[0].ran:
            arguments = target.format, folder, traced.signatures, observations[0].memory
            verdicts += pool.call(tester.files_worker, bigquery_limits.check, *arguments)
    return Validated(
        name=name,
        format=target.format,
        quantize=target.quantize,
        artifact=artifact,
        max_error=tester.budget.max_error,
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
        timed=observation.timed,
        tokens_per_second=observation.tokens_per_second,
        outputs=observation.outputs(),
        correct=sum(score.correct for score in observation.scores),
        labelled=sum(score.labelled for score in observation.scores),
    )
