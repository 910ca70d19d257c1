"""Commands for releases that are already published."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldchain.cli.run import Overrides
from coldchain.core.errors import ColdchainError

if TYPE_CHECKING:
    from coldchain.releases.operating import Release

ConfigFile = Annotated[Path, typer.Argument(help="The model's YAML config.", show_default=False)]
ReleaseId = Annotated[str | None, typer.Argument(help="A release's id, or the start of it.", show_default=False)]


def rollback(config: ConfigFile, release: ReleaseId = None, overrides: Overrides = None) -> None:
    """Go back to the release that was live before, and hold: later runs upload but do not go live."""
    from coldchain.config.loading import load
    from coldchain.releases import operating

    print(operating.rollback(load(config, overrides or []), release).summary)


def promote(config: ConfigFile, release: ReleaseId = None, overrides: Overrides = None) -> None:
    """Make a release (default: the newest) live, and end the hold."""
    from coldchain.config.loading import load
    from coldchain.releases import operating

    print(operating.promote(load(config, overrides or []), release).summary)


def releases(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each manifest and every event.")] = False,
) -> None:
    """List a model's releases, newest first."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from coldchain.config.loading import load
    from coldchain.releases import operating

    overview = operating.overview(load(config, overrides or []))
    if as_json:
        print(overview.model_dump_json(indent=2))
        return
    if not overview.releases:
        print(f"Nothing is published at {overview.url}.")
        return
    table = Table(Column("release", no_wrap=True), Column("published (UTC)", no_wrap=True), "", "targets", box=None)
    for each in overview.releases:
        marks = {"live": each.live, "held": each.live and overview.held, "newest": each.newest and not each.live}
        state = ", ".join(mark for mark, applies in marks.items() if applies)
        table.add_row(each.release, f"{each.published:%Y-%m-%d %H:%M}", state, Text(_targets(each)))
    print(overview.url)
    Console().print(table)
    if overview.held:
        print("Later runs upload but do not go live, until `coldchain promote`.")


def verify(config: ConfigFile, release: ReleaseId = None, overrides: Overrides = None) -> None:
    """Check every byte of a published release (default: the live one) against its manifest."""
    from coldchain.config.loading import load
    from coldchain.releases import operating

    release, faults = operating.verify(load(config, overrides or []), release)
    if faults:
        fix = "A run that produces this release restores its files. Otherwise, go back with `coldchain rollback`."
        raise ColdchainError("\n".join([f"Release {release} is damaged:", *(f"  {fault}" for fault in faults), fix]))
    print(f"Release {release} is whole.")


def diff(
    config: ConfigFile,
    old: Annotated[str | None, typer.Argument(help="Default: the live release.", show_default=False)] = None,
    new: Annotated[str | None, typer.Argument(help="Default: the newest release.", show_default=False)] = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what differs between two releases, and what of that would break callers."""
    from rich.console import Console
    from rich.table import Table

    from coldchain.config.loading import load
    from coldchain.releases import difference

    found = difference.between(load(config, overrides or []), old, new)
    if as_json:
        print(found.model_dump_json(indent=2))
        return
    if found.old == found.new:
        print(f"Nothing differs: both are {found.old}. To compare others, name them: `coldchain releases` lists them.")
        return
    table = Table("", found.old, found.new, box=None)
    for change in found.changes:
        table.add_row(change.what, change.old or "-", change.new or "-")
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
    verdict = f"This would break callers of {found.old}:" if found.breaks else f"Callers of {found.old} keep working."
    print("\n  ".join([f"\n{verdict}", *found.breaks]))


def _targets(release: "Release") -> str:
    from coldchain.core.units import size_text

    if release.manifest is None:
        return "its manifest is missing or damaged"
    return ", ".join(f"{name} {size_text(target.size)}" for name, target in release.manifest.targets.items())
