from coldchain.core.records import Converted, Snapshot, Traced
from coldchain.pipeline import staffing, stages
from coldchain.pipeline.head_start import CONVERT_TIMEOUT
from coldchain.targets.registry import FORMATS
from coldchain.tasks.stage import Step, stage
from coldchain.validation.standard import require_outputs


@stage("convert", retries=2, retry_delay=1, timeout=CONVERT_TIMEOUT)
def convert(step: Step, snapshot: Snapshot) -> tuple[Traced, Converted]:
    """Turn the model into plain TensorFlow ops. It is traced every time, so no edit to it can be missed."""
    config, frontend = step.config, step.run.frontend
    traced = step.run.in_source_worker(frontend.trace, snapshot)
    require_outputs(config.meanings, traced)
    for target in config.targets.values():
        FORMATS[target.format].check(target, traced)

    def lower() -> Converted:
        if staffing.writes_with_tensorflow(config):
            staffing.start_graph_worker(step.pool, config)
        return step.run.in_source_worker(stages.convert, snapshot, traced)

    return traced, step.cached(traced.digest, Converted, lower)
