from coldchain import stages
from coldchain.model_run import graph_worker
from coldchain.results import Optimized, StoredModel
from coldchain.targets.registry import FORMATS
from coldchain.tasks.stage import Step, stage


@stage("optimize", retries=2, retry_delay=1, timeout=1800)
def optimize(step: Step, frozen: StoredModel, format: str) -> Optimized:
    """Run Grappler and our rewrites, and leave only ops that the format's runtime has."""

    def compute() -> Optimized:
        step.crew.warm(FORMATS[format].runtime_module or "plain")
        return step.crew.call(graph_worker(step.config), stages.optimize, frozen, format)

    return step.cached((frozen, format), Optimized, compute)
