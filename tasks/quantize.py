from coldchain.core.records import Artifact, Optimized
from coldchain.pipeline.precision import quantizing
from coldchain.tasks.stage import Step, stage
from coldchain.validation.trials import TargetTester

ONLY_FOR_GATES = {"max_memory", "max_size", "max_latency", "min_agreement", "min_accuracy", "bigquery"}
ONLY_FOR_SEARCH = {"max_error", "max_kl", "mixed_precision"}


@stage("quantize", retries=2, retry_delay=1, timeout=7200)
def quantize(step: Step, optimized: Optimized, tester: TargetTester) -> Artifact:
    """Write a target's files, keeping layers at higher precision where its error budget needs that."""
    target = tester.target
    if target.quantize == "none":
        key: object = (optimized, target.model_dump(exclude=ONLY_FOR_GATES | ONLY_FOR_SEARCH))
    else:
        key = (optimized, target.model_dump(exclude=ONLY_FOR_GATES), tester.identity)
    return step.cached(key, Artifact, lambda: quantizing.quantize(tester, optimized), keep_if=lambda _: tester.all_ran)
