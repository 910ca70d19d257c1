"""`report.html`: one page for a release, or for a stopped one, that needs no network and no script."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from coldchain.core import records
from coldchain.core.redaction import redact
from coldchain.core.units import error_text, size_text, time_text
from coldchain.releases.manifest import Manifest
from coldchain.releases.report import figures, plot
from coldchain.targets.registry import FORMATS


def render(manifest: Manifest, previous: Manifest | None, url: str) -> str:
    """`url` is the release's folder; for a stopped release, where it would have gone."""
    signatures = {name: records.Signature(**each.model_dump()) for name, each in manifest.signatures.items()}
    folder = redact(url).rstrip("/")
    snippets = {
        name: FORMATS[target.format].snippet(f"{folder}/{name}" if folder else name, signatures)
        for name, target in manifest.targets.items()
    }
    page = _templates().get_template("page.html")
    return page.render(
        manifest=manifest,
        previous=previous,
        rows=figures.rows(manifest, previous),
        plot=plot.size_against_error(manifest, previous),
        snippets=snippets,
    )


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"size": size_text, "time": time_text, "error": error_text, "share": figures.share}
    return templates
