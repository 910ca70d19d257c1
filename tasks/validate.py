from coldchain.core.records import Artifact, Optimized, Reference, Snapshot, Traced, Validated
from coldchain.pipeline import summary
from coldchain.pipeline.head_start import VALIDATE_TIMEOUT
from coldchain.pipeline.staffing import rest_source_worker
from coldchain.tasks.stage import Step, stage
from coldchain.validation import validating
from coldchain.validation.trials import TargetTester
from coldchain.workers import machine


@stage("validate", retries=2, retry_delay=1, timeout=VALIDATE_TIMEOUT, listed=False)
def run_source(step: Step, snapshot: Snapshot, traced: Traced) -> Reference:
    """Get the source model's own answers, once for all targets."""
    frontend = step.run.frontend
    calls = [(each.entry, each.inputs, each.nudge, each.step) for each in traced.examples]
    reference = step.cached(
        (frontend.identity(snapshot, traced), calls),
        Reference,
        lambda: step.run.in_source_worker(frontend.reference, snapshot, traced),
    )
    rest_source_worker(step.pool, step.config)
    return reference


@stage("validate", retries=2, retry_delay=1, timeout=VALIDATE_TIMEOUT)
def validate(step: Step, name: str, optimized: Optimized, artifact: Artifact, tester: TargetTester) -> Validated:
    """Run the very bytes that will be published in their real runtime. A stopped target is judged afresh next time."""
    target = tester.target
    judged = (name, artifact, optimized.nodes_before, optimized.nodes_after)
    standard = (target.model_dump(), tester.traced, tester.identity)
    where = machine.identity() if target.max_latency else machine.kind()
    validated = step.cached(
        (judged, standard, where),
        Validated,
        lambda: validating.validate(name, tester, optimized, artifact),
        keep_if=lambda validated: validated.passed,
    )
    step.failed_gates = summary.failures([validated])
    return validated
