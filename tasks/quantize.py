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

    def earlier() -> Choices | None:
        return step.pool.call("plain", live_choices, step.config, step.part) if step.config.publish else None

    def write() -> Artifact:
        if tester:
            artifact = quantizing.quantize(tester, optimized, earlier)
        else:
            artifact = quantizing.unquantized(step.pool, step.config, optimized, target)
        step.run.copies.start(artifact.files)
        return artifact

    if tester is None:
        return step.cached((optimized, target.model_dump(exclude=ONLY_FOR_GATES | ONLY_FOR_SEARCH)), Artifact, write)
    unused = ONLY_FOR_GATES - {"max_size"} if target.quantize == "fit" else ONLY_FOR_GATES
    key = (optimized, target.model_dump(exclude=unused), tester.identity)
    return step.cached(key, Artifact, write, keep_if=lambda _: tester.all_ran)
