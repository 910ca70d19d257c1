from coldchain.core.records import Artifact, Choices, Optimized
from coldchain.pipeline.precision import quantizing
from coldchain.pipeline.precision.history import live_choices
from coldchain.targets.options import Target
from coldchain.tasks.stage import Step, stage
from coldchain.validation.trials import TargetTester

ONLY_FOR_GATES = {"max_memory", "max_size", "max_latency", "min_agreement", "min_accuracy", "bigquery"}
ONLY_FOR_SEARCH = {"max_error", "max_kl", "mixed_precision"}


@stage("quantize", retries=2, retry_delay=1, timeout=7200)
def quantize(step: Step, optimized: Optimized, target: Target, tester: TargetTester | None) -> Artifact:
    """Write a target's files, with more bits where its budget needs them. In float32, it needs no `tester`."""

    def sent_ahead(artifact: Artifact) -> Artifact:
        step.run.copies.start(artifact.files)
        return artifact

    if tester is None:
        key: object = (optimized, target.model_dump(exclude=ONLY_FOR_GATES | ONLY_FOR_SEARCH))
        return step.cached(
            key, Artifact, lambda: sent_ahead(quantizing.unquantized(step.pool, step.config, optimized, target))
        )
    unused = ONLY_FOR_GATES - {"max_size"} if target.quantize == "fit" else ONLY_FOR_GATES
    key = (optimized, target.model_dump(exclude=unused), tester.identity)

    def earlier() -> Choices | None:
        return step.pool.call("plain", live_choices, step.config, step.part) if step.config.publish else None

    return step.cached(
        key,
        Artifact,
        lambda: sent_ahead(quantizing.quantize(tester, optimized, earlier)),
        keep_if=lambda _: tester.all_ran,
    )
