"""`coldchain check`."""

import os
import tempfile
import textwrap

import typer

from coldchain.cli.run import Configs, Overrides
from coldchain.core.errors import ConfigError


def check(configs: Configs, overrides: Overrides = None) -> None:
    """Find what would fail (config, source, shapes, primitives, ops, destination), and write nothing."""
    from coldchain.config import loading
    from coldchain.flows import check as checking

    status = 0
    with tempfile.TemporaryDirectory(prefix="coldchain-check-") as throwaway:
        os.environ.update(COLDCHAIN_HOME=throwaway, COLDCHAIN_STORE="")
        for file in loading.find(configs):
            typer.secho(file, bold=True)
            try:
                findings = {"config": None, **checking.check(loading.load(file, overrides or ()))}
            except ConfigError as error:
                findings, status = {"config": str(error)}, 2
            for subject, problem in findings.items():
                mark = typer.style("FAIL", fg="red") if problem else typer.style("ok  ", fg="green")
                typer.echo(f"  {mark} {subject}")
                if problem:
                    typer.echo(textwrap.indent(problem, " " * 7))
                    status = status or 1
    raise typer.Exit(status)
