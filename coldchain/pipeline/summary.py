"""Turn what a run did into its outcome."""

from collections.abc import Iterable

from coldchain.config.schema import STAGES, Config
from coldchain.core.errors import ColdchainError, ConfigError, GateError
from coldchain.core.records import Candidate, Published, Validated
from coldchain.pipeline.outcome import Outcome, StageRun, TargetSummary
from coldchain.releases import contents, destinations, manifest, report
from coldchain.releases.history import read_pointer
from coldchain.releases.manifest import Manifest
from coldchain.store.home import home


def failures(targets: Iterable[Validated]) -> str:
    return "\n".join(
        f"Target `{target.name}` was stopped by the {verdict.gate} gate. {verdict.detail}"
        for target in targets
        for verdict in target.verdicts
        if not verdict.passed
    )


def require_passed(candidate: Candidate) -> None:
    if failed := failures(candidate.targets.values()):
        raise GateError(f"{failed}\nNothing was published.")


def live_manifest(config: Config) -> Manifest | None:
    """What the report of a stopped release compares it with."""
    with destinations.opened(config) as destination:
        live, _ = read_pointer(destination)
        return contents.read_manifest(destination, live) if live else None


def outcome(
    config: Config,
    stages: list[StageRun],
    candidate: Candidate | None,
    published: Published | None,
    error: ColdchainError | None,
    live: Manifest | None,
) -> Outcome:
    url = published.url if published else None
    return Outcome(
        name=config.name,
        status="failed" if error else published.status if published else "validated",
        release=published.release if published else None,
        error=str(error) if error else None,
        reason=published.reason if published else None,
        bad_config=isinstance(error, ConfigError),
        url=url,
        report=f"{url}/report.html" if url else _write_local_report(config, candidate, live) if candidate else None,
        constraints=candidate.traced.constraints if candidate else [],
        targets=_summaries(candidate, url) if candidate else [],
        stages=sorted(stages, key=lambda ended: STAGES.index(ended.stage)),
    )


def _write_local_report(config: Config, candidate: Candidate, live: Manifest | None) -> str:
    """The report of a release that was stopped or not published. Returns its path."""
    described = manifest.build(config, candidate)
    file = home("reports", config.name) / f"{described.release}.html"
    file.write_text(report.render(described, live, f"{config.name}/{described.release}"), encoding="utf-8")
    return str(file)


def _summaries(candidate: Candidate, url: str | None) -> list[TargetSummary]:
    return [
        TargetSummary(
            name=name,
            format=target.format,
            quantize=target.artifact.mode,
            kept=target.artifact.kept,
            size=target.artifact.size,
            error=target.error,
            passed=target.passed,
            url=url and f"{url}/{name}",
            outputs=target.measurements[0].outputs if target.measurements else [],
            notes=target.artifact.notes,
            failed_gates=[verdict.gate for verdict in target.verdicts if not verdict.passed],
            tokens_per_second=target.measurements[0].tokens_per_second if target.measurements else None,
            accuracy=min((each.correct / each.labelled for each in target.measurements if each.labelled), default=None),
        )
        for name, target in candidate.targets.items()
    ]
