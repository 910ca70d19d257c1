"""`report.html`: one page for a release, or for one run, that needs no network and no script."""

import shlex
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from coldchain.core.redaction import redact
from coldchain.core.units import error_text, size_text, time_text
from coldchain.releases.manifest import Manifest
from coldchain.releases.report import figures, plot
from coldchain.releases.report.usage import usage_of
from coldchain.targets.registry import FORMATS

if TYPE_CHECKING:
    from jinja2 import Template


@dataclass(frozen=True)
class OwnRun:
    """A run that keeps its report to itself, since no release shows what it saw."""

    file: str
    failure: str | None = None  # of another kind than a gate's


def render(manifest: Manifest, previous: Manifest | None, url: str | None, own: OwnRun | None = None) -> str:
    """`url` is the release's folder, or None if it was not published."""
    folder = None if url is None else redact(url).rstrip("/")
    snippets = {
        name: [] if folder is None else FORMATS[target.format].snippets(usage_of(manifest, name, folder))
        for name, target in manifest.targets.items()
    }
    return page().render(
        manifest=manifest,
        previous=previous,
        folder=folder,
        own=own,
        rows=figures.rows(manifest, previous),
        plot=plot.size_against_error(manifest, previous),
        snippets=snippets,
    )


@cache
def page() -> "Template":
    """With its parts compiled too, so that a worker can do this ahead of time."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"size": size_text, "time": time_text, "error": error_text, "share": figures.share}
    templates.filters["quoted"] = shlex.quote
    return {name: templates.get_template(name) for name in templates.list_templates(["html"])}["page.html"]
