from coldchain.releases import publishing
from coldchain.results import Candidate, Published
from coldchain.tasks.stage import Step, stage


@stage("publish", retries=5, retry_delay=2, timeout=3600)
def publish(step: Step, candidate: Candidate) -> Published:
    """Upload the release and make it live. The destination is the cache: what it holds is not sent again."""
    published = step.crew.call("plain", publishing.publish, step.config, candidate)
    step.was_cached = published.status == "unchanged" and not step.redone
    return published
