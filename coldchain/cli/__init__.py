"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from coldchain.cli import cache, check, init, inspect, preview, releases, run, schema, serve
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.core.redaction import redact

COMMANDS: list[Callable[..., None]] = [
    *(run.run, init.init, check.check, inspect.inspect, preview.preview, serve.serve),
    *(releases.rollback, releases.promote, releases.releases, releases.diff, releases.verify, schema.schema),
]

app = typer.Typer(
    help="A checkpoint goes in; small, checked TF.js, TFLite and SavedModel releases come out.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"coldchain {version('coldchain')}")
        raise typer.Exit


@app.callback()
def options(
    verbose: run.Verbose = False,
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    if verbose:
        os.environ["COLDCHAIN_VERBOSE"] = "1"


def main() -> None:
    try:
        app(prog_name="coldchain")
    except ColdchainError as error:
        print(redact(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
