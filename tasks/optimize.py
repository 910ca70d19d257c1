from coldchain.core.records import Converted, Optimized, StoredModel
from coldchain.pipeline import stages
from coldchain.pipeline.staffing import graph_worker
from coldchain.sources.examples.fixing import InputShapes
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS
from coldchain.tasks.stage import Step, stage


@stage("optimize", retries=2, retry_delay=1, timeout=1800)
def optimize(step: Step, frozen: StoredModel, converted: Converted, target: Target, shapes: InputShapes) -> Optimized:
    """Run Grappler once per program, our rewrites once per checkpoint, and leave only ops that the format has."""
    format = FORMATS[target.format]

    def run_grappler() -> StoredModel:
        return step.pool.call(graph_worker(step.config), stages.run_grappler, frozen, shapes)

    def bind() -> StoredModel:
        program = step.cached(("grappler", frozen, shapes), StoredModel, run_grappler)
        return step.pool.call("plain", stages.bind, program, converted.weights)

    def legalize() -> Optimized:
        step.pool.warm(format.runtime_module or "plain")
        bound = step.cached(("bound", converted, shapes), StoredModel, bind)
        model = step.pool.call("plain", stages.legalize, bound, target)
        return Optimized(model=model, nodes_before=converted.program.nodes, nodes_after=model.nodes)

    return step.cached((converted, format.name, format.variant(target), shapes), Optimized, legalize)
