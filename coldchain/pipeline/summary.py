"""Turn what a run did into its outcome."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import mkdtemp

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


def compared_manifest(config: Config, release: str | None) -> Manifest | None:
    """A published release's own manifest, or else the live release's, for a stopped one to be compared with."""
    with destinations.opened(config) as destination:
        return contents.manifest_if_sound(destination, release or read_pointer(destination)[0])


def outcome(
    config: Config,
    stages: list[StageRun],
    candidate: Candidate | None,
    published: Published | None,
    error: ColdchainError | None,
    compared: Manifest | None,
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
        report=_report(manifest.build(config, candidate), url, error, compared) if candidate else None,
        constraints=candidate.traced.constraints if candidate else [],
        targets=_summaries(candidate, url) if candidate else [],
        stages=sorted(stages, key=lambda ended: STAGES.index(ended.stage)),
    )


def _report(described: Manifest, url: str | None, error: ColdchainError | None, compared: Manifest | None) -> str:
    """The release's own, if it was judged as in this run. Otherwise the run keeps one, which no other replaces."""
    if url and (compared is None or compared.checks == described.checks):
        return f"{url}/report.html"
    prefix = f"{described.created:%Y%m%d-%H%M%S}-{described.release}-"
    folder = Path(mkdtemp(prefix=prefix, dir=home("reports", described.name)))
    own = report.OwnRun(str(folder / "report.html"), str(error) if error and described.passed else None)
    (folder / "manifest.json").write_bytes(described.to_json())
    Path(own.file).write_text(report.render(described, None if url else compared, url, own), encoding="utf-8")
    return own.file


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
