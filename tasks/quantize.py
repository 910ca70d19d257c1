from coldchain.quantization import quantizing
from coldchain.results import Artifact, Optimized
from coldchain.tasks.stage import Step, stage
from coldchain.validation.trials import Proving

ONLY_FOR_GATES = {"max_memory", "max_size", "max_latency", "min_agreement", "min_accuracy", "bigquery"}
ONLY_FOR_SEARCH = {"max_error", "max_kl", "mixed_precision"}


@stage("quantize", retries=2, retry_delay=1, timeout=7200)
def quantize(step: Step, optimized: Optimized, proving: Proving) -> Artifact:
    """Write a target's files, keeping layers at higher precision where its error budget needs that."""
    target = proving.target
    if target.quantize == "none":
        key: object = (optimized, target.model_dump(exclude=ONLY_FOR_GATES | ONLY_FOR_SEARCH))
    else:
        key = (optimized, target.model_dump(exclude=ONLY_FOR_GATES), proving.identity)
    return step.cached(
        key, Artifact, lambda: quantizing.quantize(proving, optimized), keep_if=lambda _: proving.all_ran
    )
