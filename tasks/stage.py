"""What makes a function a stage: a Prefect task with the config's retry policy, a timeout and a cache."""

import time
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.states import Completed, Failed

from coldchain.config.schema import RetryPolicy, Stage
from coldchain.core import progress
from coldchain.core.errors import TransientError, explain
from coldchain.core.records import Record
from coldchain.core.redaction import redact
from coldchain.core.retrying import JITTER, with_retries
from coldchain.pipeline.head_start import stage_key
from coldchain.pipeline.outcome import StageRun
from coldchain.pipeline.run import Run, watcher
from coldchain.store import cache
from coldchain.workers.pool import deadline

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", bound=Record)


class Step:
    """One stage of one run, for one format or target where the stage has several."""

    def __init__(self, run: Run, stage: Stage, part: str | None) -> None:
        self.run, self.config, self.pool = run, run.config, run.pool
        self.stage, self.part = stage, part
        self.title = f"{run.config.name}: {stage} {part or ''}".rstrip()
        self.redone = run.redoes(stage, part)
        self.was_cached = False
        self.attempts = 0
        self.failed_gates = ""  # they fail its task, while the run goes on to judge the other targets

    def cached(
        self, key: object, kind: type[R], compute: Callable[[], R], keep_if: Callable[[R], bool] = lambda _: True
    ) -> R:
        """Prefect's own cache cannot tell that a result's blobs are gone, so the store keeps the results."""
        key = stage_key(self.stage, key)
        result = None if self.redone and key not in self.run.computed else cache.lookup(key, kind)
        was_cached = result is not None
        if result is None:
            result = compute()
            if keep_if(result):
                cache.save(key, result)
                self.run.computed.add(key)
        self.was_cached = was_cached  # `compute` may have asked for results of its own
        return result


class StageTask(Generic[P, T]):
    def __init__(self, stage: Stage, policy: RetryPolicy, body: Callable[Concatenate[Step, P], T], listed: bool):
        self.stage, self.policy, self.body, self.listed = stage, policy, body, listed

    def __call__(self, run: Run, *arguments: P.args, **_: P.kwargs) -> T:
        return self.of(None)(run, *arguments, **_)

    def of(self, part: str | None) -> Callable[Concatenate[Run, P], T]:
        return partial(self._run, part)

    def _run(self, part: str | None, run: Run, /, *arguments: Any) -> T:
        step, started, ended = Step(run, self.stage, part), time.time(), None
        policy = self.policy.with_choices(run.config.stages.get(self.stage))
        delays = policy.delays

        def attempt(*inputs: Any) -> T:
            return copy_context().run(self._attempt, step, policy, inputs)

        if not self.listed:
            step.title = f"{run.config.name}: {self.body.__name__.replace('_', ' ')}"
        try:
            if FlowRunContext.get():
                result = self._as_task(step, attempt, delays, arguments)
            else:
                result = with_retries(partial(attempt, *arguments), delays)
            seconds = round(time.time() - started, 3)
            ended = StageRun(
                stage=self.stage,
                part=part,
                cached=step.was_cached,
                started=started,
                seconds=seconds,
                attempts=step.attempts,
            )
        finally:
            if self.listed and (watching := watcher.get()):
                watching.ended(step.title, ended)
        if self.listed:
            run.stages.append(ended)
        return result

    def _attempt(self, step: Step, policy: RetryPolicy, inputs: tuple[Any, ...]) -> T:
        step.attempts += 1
        deadline.set(time.monotonic() + (policy.timeout or float("inf")))
        watching = watcher.get() if self.listed else None
        progress.listener.set(partial(watching.working, step.title) if watching else None)
        progress.say("")
        try:
            return self.body(step, *inputs)  # type: ignore[call-arg]
        except Exception as error:
            failure = explain(error)
        if isinstance(failure, TransientError):
            if watching and step.attempts <= (policy.retries or 0):
                watching.retrying(step.title, str(failure))
            tries = f"{step.attempts} attempts" if step.attempts > 1 else "1 attempt"
            failure = TransientError(
                f"{self.stage} failed after {tries}. {str(failure).replace('<stage>', self.stage)}"
            )
        raise failure

    def _as_task(self, step: Step, attempt: Callable[..., T], delays: list[float], arguments: tuple[Any, ...]) -> T:
        results: list[T] = []

        def run_stage(inputs: tuple[Any, ...]) -> State[T]:
            results.append(attempt(*inputs))
            if step.failed_gates:
                return Failed(message=redact(step.failed_gates))
            return Completed(name="Cached" if step.was_cached else "Completed", data=results[0])

        state = Task(
            run_stage,
            name=self.body.__name__,
            description=self.body.__doc__,
            task_run_name=step.title.replace("{", "{{").replace("}", "}}"),
            retries=len(delays),
            retry_delay_seconds=delays or None,
            retry_jitter_factor=JITTER,
            retry_condition_fn=lambda _task, _run, state: isinstance(state.data, TransientError),
            cache_policy=NO_CACHE,
            persist_result=False,
        )(arguments, return_state=True)
        if not results:
            state.result()  # raises what the last attempt did
        return results[0]


def stage(
    name: Stage, retries: int, retry_delay: float, timeout: float, listed: bool = True
) -> Callable[[Callable[Concatenate[Step, P], T]], StageTask[P, T]]:
    """The numbers are the defaults, which `stages:` in the config overrides."""
    policy = RetryPolicy(retries=retries, retry_delay=retry_delay, timeout=timeout)
    return lambda body: StageTask(name, policy, body, listed)
