from coldchain.core.records import Candidate, Published
from coldchain.pipeline import summary
from coldchain.releases import accuracy, publishing
from coldchain.releases.destinations import POLICY
from coldchain.tasks.stage import Step, stage


@stage("publish", **POLICY.model_dump(), listed=False)
def compare_with_live(step: Step, candidate: Candidate) -> Candidate:
    """Run the live release on today's labelled examples, and stop a target that is clearly less accurate."""
    compared = accuracy.compared_with_live(step.pool, step.config, candidate)
    step.failed_gates = summary.failures(compared.targets.values())
    return compared


@stage("publish", **POLICY.model_dump())
def publish(step: Step, candidate: Candidate) -> Published | None:
    """Upload the release and make it live. The destination is the cache: what it holds is not sent again."""
    published = step.pool.call("plain", publishing.publish, step.config, candidate)
    step.was_cached = published is not None and published.status == "unchanged" and not step.redone
    return published
