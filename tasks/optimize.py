from coldchain.core.records import Optimized, StoredModel
from coldchain.pipeline import stages
from coldchain.pipeline.run import graph_worker
from coldchain.targets.registry import FORMATS
from coldchain.tasks.stage import Step, stage


@stage("optimize", retries=2, retry_delay=1, timeout=1800)
def optimize(step: Step, frozen: StoredModel, converted: StoredModel, format: str) -> Optimized:
    """Run Grappler once per program, our rewrites once per checkpoint, and leave only ops that the format has."""

    def run_grappler() -> StoredModel:
        return step.pool.call(graph_worker(step.config), stages.run_grappler, frozen)

    def bind() -> StoredModel:
        program = step.cached(("grappler", frozen), StoredModel, run_grappler)
        return step.pool.call("plain", stages.bind, program, converted)

    def legalize() -> Optimized:
        step.pool.warm(FORMATS[format].runtime_module or "plain")
        model = step.pool.call("plain", stages.legalize, step.cached(("bound", converted), StoredModel, bind), format)
        return Optimized(model=model, nodes_before=frozen.nodes, nodes_after=model.nodes)

    return step.cached((converted, format), Optimized, legalize)
