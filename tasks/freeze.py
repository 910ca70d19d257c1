from coldchain import stages
from coldchain.model_run import graph_worker
from coldchain.results import StoredModel
from coldchain.tasks.stage import Step, stage


@stage("freeze", retries=2, retry_delay=1, timeout=1800)
def freeze(step: Step, converted: StoredModel) -> StoredModel:
    """Turn variables into constants with `convert_variables_to_constants_v2`."""
    worker = graph_worker(step.config)
    return step.cached(converted, StoredModel, lambda: step.crew.call(worker, stages.freeze, converted))
