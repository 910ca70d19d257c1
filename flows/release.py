"""Release one model."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from prefect import flow

from coldchain.config import loading
from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError, ConfigError, GateError, UnsupportedError, explain
from coldchain.core.records import (
    Candidate,
    Converted,
    Example,
    Optimized,
    Published,
    Reference,
    Snapshot,
    StoredModel,
    Traced,
    Validated,
    digest_of,
)
from coldchain.flows import ui
from coldchain.pipeline import refusing, summary
from coldchain.pipeline.outcome import Outcome
from coldchain.pipeline.run import RerunFrom, Run
from coldchain.pipeline.staffing import graph_worker, writes_with_tensorflow
from coldchain.sources.examples import fixing
from coldchain.targets.registry import FORMATS
from coldchain.tasks.convert import convert
from coldchain.tasks.fetch import fetch, fetch_assets
from coldchain.tasks.freeze import freeze
from coldchain.tasks.optimize import optimize
from coldchain.tasks.publish import compare_with_live
from coldchain.tasks.publish import publish as publish_stage
from coldchain.tasks.quantize import quantize
from coldchain.tasks.validate import run_source, validate
from coldchain.validation.trials import TargetTester
from coldchain.workers.pool import beside


def build(run: Run) -> Candidate:
    """Every stage before publishing."""
    targets = run.config.targets
    formats = dict.fromkeys(target.format for target in targets.values())
    for install in filter(None, (FORMATS[format].first_use() for format in formats)):
        beside(partial(run.pool.call, "plain", install))  # if it fails, validate tries again and says why

    snapshot = fetch(run)
    assets = fetch_assets(run) if run.config.assets else {}
    run.make_room(snapshot.size)
    traced, converted = convert(run, snapshot)
    sizes = fixing.fixed_sizes(run.config, traced)
    views = {
        name: run.pool.call("plain", fixing.refitted, traced, own) if own else traced for name, own in sizes.items()
    }
    answers = beside(lambda: _answers(run, snapshot, [traced, *views.values()]))
    frozen = freeze(run, converted)
    optimized = _optimized(run, snapshot, frozen, converted, traced, sizes)
    if not writes_with_tensorflow(run.config):
        run.pool.rest(graph_worker(run.config))

    def ask_source(examples: list[Example]) -> Reference:
        return run_source(run, snapshot, traced.model_copy(update={"examples": examples}))

    def tester_of(name: str) -> TargetTester:
        own = answers.result()[1 + list(targets).index(name)]
        view, worker = own.completing(views[name]), graph_worker(run.config)
        return TargetTester(run.pool, targets[name], view, own, worker, run.config.meanings, ask_source)

    def finish(name: str) -> Validated:
        model, target = optimized[name], targets[name]
        tester = None if target.quantize == "none" else tester_of(name)  # which waits for the source's answers
        artifact = quantize.of(name)(run, model, target, tester)
        tester = tester or tester_of(name)
        validated = validate.of(name)(run, name, model, artifact, tester).model_copy(update={"sizes": sizes[name]})
        return validated if validated.passed else _with_lines(run, snapshot, traced, validated)

    validated = run.for_each(targets, finish)
    reference = answers.result()[0]
    return Candidate(
        name=run.config.name,
        traced=reference.completing(traced),
        reference=reference,
        targets=validated,
        assets=assets,
        source_file=snapshot.chosen,
        began=run.began,
    )


def _answers(run: Run, snapshot: Snapshot, views: Sequence[Traced]) -> list[Reference]:
    distinct = {digest_of(view.examples): view for view in views}
    answers = {key: run_source(run, snapshot, view) for key, view in distinct.items()}
    return [answers[digest_of(view.examples)] for view in views]


def _optimized(
    run: Run,
    snapshot: Snapshot,
    frozen: StoredModel,
    converted: Converted,
    traced: Traced,
    sizes: dict[str, dict[str, int]],
) -> dict[str, Optimized]:
    """Once per format, and once more for each target that has other sizes or ops than the format's plain ones."""
    made: dict[str, Optimized | str] = {}
    results = {}
    for name, target in run.config.targets.items():
        variant, shapes = FORMATS[target.format].variant(target), fixing.input_shapes(traced, sizes[name])
        if (key := digest_of(target.format, variant, shapes)) not in made:
            part = name if variant or shapes else target.format
            try:
                made[key] = optimize.of(part)(run, frozen, converted, target, shapes)
            except UnsupportedError as refusal:  # go on, to report every format's at once
                made[key] = str(refusal)
        results[name] = made[key]
    if refusals := {name: result for name, result in results.items() if isinstance(result, str)}:
        raise refusing.error(run, snapshot, refusals)
    return {name: result for name, result in results.items() if isinstance(result, Optimized)}


def _with_lines(run: Run, snapshot: Snapshot, traced: Traced, stopped: Validated) -> Validated:
    """A gate names a step of the model. Its line is looked up afresh, since no cached result depends on lines."""
    if not any(verdict.steps for verdict in stopped.verdicts):
        return stopped
    steps = [step for verdict in stopped.verdicts for step in verdict.steps]
    lines = run.pool.call(run.frontend.worker, run.frontend.lines, run.config, snapshot, traced, steps)
    return stopped.model_copy(update={"verdicts": [verdict.located(lines) for verdict in stopped.verdicts]})


def release_config(config: Config, targets: Sequence[str], rerun_from: RerunFrom, publish: bool) -> Outcome:
    config = _narrowed(config, targets, publish)
    candidate: Candidate | None = None
    published: Published | None = None
    error = compared = None
    with Run(config, rerun_from, targets, publish) as run:
        try:
            candidate = built = build(run)
            summary.require_passed(candidate)
            while publish and not published:  # again if another release went live after the comparison
                candidate = compare_with_live(run, built) if built.traced.has_labels else built
                summary.require_passed(candidate)
                published = publish_stage(run, candidate)
        except Exception as failure:
            error = explain(failure)
        if published or (publish and candidate and isinstance(error, GateError)):
            own = published.release if published else None
            with suppress(ColdchainError):
                compared = run.pool.call("plain", summary.compared_manifest, config, own)
    return summary.outcome(config, run.stages, candidate, published, error, compared)


def release_file(
    file: str, overrides: Sequence[str], targets: Sequence[str], rerun_from: RerunFrom, publish: bool
) -> Outcome:
    try:
        return release_config(loading.load(file, overrides), targets, rerun_from, publish)
    except Exception as error:
        return failed(file, overrides, error)


def failed(file: str, overrides: Sequence[str], error: BaseException) -> Outcome:
    name, reason = loading.name_of(file, overrides), explain(error)
    return Outcome(name=name, status="failed", error=str(reason), bad_config=isinstance(reason, ConfigError))


@flow(name="release", flow_run_name=ui.run_name, persist_result=False)
def release(
    config: str,
    overrides: Sequence[str] = (),
    targets: Sequence[str] = (),
    rerun_from: RerunFrom = "nothing",
    publish: bool = True,
) -> Outcome:
    """Convert, check and publish one model.

    Args:
        config: The model's YAML file. It is read afresh on every run.
        overrides: Changes for this run alone, each as KEY.PATH=VALUE, such as targets.web.quantize=uint8.
        targets: The targets to redo with "rerun from", or to check when not publishing. A release always has all.
        rerun_from: Redo this stage and the later ones, even if they are cached.
        publish: Turn off to convert and validate only.
    """
    return ui.conclude(release_file(config, overrides, targets, rerun_from, publish))


def release_loaded(config: Config, rerun_from: RerunFrom, publish: bool) -> Outcome:
    """The same flow for a config that is in memory, and so cannot be a parameter."""

    @flow(name="release", flow_run_name=f"release {config.name}", persist_result=False)
    def from_python() -> Outcome:
        return ui.conclude(release_config(config, (), rerun_from, publish))

    return ui.orchestrated(from_python)()


def _narrowed(config: Config, targets: Sequence[str], publish: bool) -> Config:
    if unknown := [name for name in targets if name not in config.targets]:
        raise ConfigError(f"There is no target `{unknown[0]}`. Choose from {', '.join(config.targets)}.")
    if publish and config.publish is None:
        raise ConfigError(f"{config.name} has nowhere to go. Add `publish: {{to: FOLDER}}`, or run with --no-publish.")
    if publish or not targets:
        return config
    return config.model_copy(update={"targets": {name: config.targets[name] for name in targets}})
