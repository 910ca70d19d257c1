"""`coldchain init`: a first config."""

from pathlib import Path
from typing import Annotated

import typer


def init(
    source: Annotated[str, typer.Argument(help="A checkpoint, SavedModel or Keras file: a path or URL.")],
    model: Annotated[
        str | None, typer.Option(help="FILE.py:NAME of the function or module. Default: the only one in this folder.")
    ] = None,
    arg: Annotated[
        list[str] | None, typer.Option(help="KEY=VALUE for a module class or a factory. May be repeated.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", help="NAME:SHAPE[:DTYPE], such as x:batch,28,28,1. Default: as in the examples."),
    ] = None,
    examples: Annotated[
        str | None, typer.Option(help="Example inputs. Default: the only .npz or .npy file in this folder.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the source's.")] = None,
    to: Annotated[str, typer.Option(help="The path or URL that releases go to.")] = "releases",
    output: Annotated[Path, typer.Option("--output", "-o", help="The config to write.")] = Path("coldchain.yaml"),
) -> None:
    """Look at a checkpoint, SavedModel or Keras file, and write a commented config for it."""
    import shlex

    from coldchain.sources.first_config.drafting import Wishes, write_config

    gaps = write_config(Wishes(source, model, arg or [], inputs or [], examples, name, to), output)
    print(f"Wrote {output}.")
    for gap in gaps:
        print(f"Still to fill in: {gap}")
    print(f"{'Then' if gaps else 'Next'}: coldchain run {shlex.quote(str(output))}")
