from coldchain.core.records import Converted, StoredModel
from coldchain.pipeline import stages
from coldchain.pipeline.staffing import graph_worker
from coldchain.tasks.stage import Step, stage


@stage("freeze", retries=2, retry_delay=1, timeout=1800)
def freeze(step: Step, converted: Converted) -> StoredModel:
    """Turn variables into constants with `convert_variables_to_constants_v2`. New weights reuse the result."""
    worker = graph_worker(step.config)
    return step.cached(converted.program, StoredModel, lambda: step.pool.call(worker, stages.freeze, converted))
