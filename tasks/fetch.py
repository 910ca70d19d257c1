from coldchain.core.records import Files, Snapshot
from coldchain.sources import assets, fetching
from coldchain.tasks.stage import Step, stage


@stage("fetch", retries=5, retry_delay=2, timeout=3600)
def fetch(step: Step) -> Snapshot:
    """Bring the source to this machine, unless it is here and has not changed."""
    source = step.config.source
    if source.url is None:
        return step.cached(None, Snapshot, Snapshot)
    url = source.url
    fingerprint = step.pool.call("plain", fetching.fingerprint, url, source.step)
    return step.cached(
        (url, fingerprint), Snapshot, lambda: step.pool.call("plain", fetching.fetch, url, fingerprint, source.step)
    )


@stage("fetch", retries=5, retry_delay=2, timeout=3600, listed=False)
def fetch_assets(step: Step) -> Files:
    """Bring the files that are released beside the model to this machine."""
    return step.pool.call("plain", assets.fetch, step.config)
