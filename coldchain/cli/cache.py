"""`coldchain cache`."""

from typing import Annotated

import typer

from coldchain.core.errors import ConfigError

SECONDS_PER_DAY = 86_400

app = typer.Typer(help="Show the store's size, or prune it.", invoke_without_command=True)


@app.callback()
def default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@app.command()
def show() -> None:
    """Show where the store is and what it holds."""
    from coldchain.core.units import size_text
    from coldchain.store import pruning
    from coldchain.store.home import home

    usage = pruning.usage()
    print(f"{home('store')}: {usage['results'].files} cached results", end=", ")
    print(f"{usage['blobs'].files} files, {size_text(sum(part.size for part in usage.values()))}")


@app.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Remove what no run has used for this many days.")] = 30,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Then remove the least recently used until this much is left.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove all that no running job is using.")] = False,
) -> None:
    """Free disk space. Running jobs and published releases are not affected."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    from coldchain.core.units import size_text
    from coldchain.store import pruning

    try:
        keep_bytes = 0 if everything else TypeAdapter(ByteSize | None).validate_python(max_size)
    except ValidationError:
        raise ConfigError(f"--max-size: `{max_size}` is not a size. Write it like 20GB.") from None
    removed = pruning.prune(days * SECONDS_PER_DAY, keep_bytes)
    print(f"Removed {removed.files} files, {size_text(removed.size)}.")
