"""`coldchain preview`: a release in the browser."""

from typing import Annotated

import typer

from coldchain.cli.run import Overrides


def preview(
    release: Annotated[
        str,
        typer.Argument(help="A config, for its live release; or any address that a run printed.", show_default=False),
    ],
    overrides: Overrides = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 takes a free one.")] = 0,
) -> None:
    """Serve a release's report, and a page that runs its TF.js or LiteRT.js model in your browser."""
    import threading
    from contextlib import suppress

    from coldchain.releases import previewing

    with suppress(KeyboardInterrupt), previewing.serving(previewing.locate(release, overrides or []), port) as url:
        print(f"Model:  {url}\nReport: {url}release/report.html\nPress Ctrl-C to stop.", flush=True)
        threading.Event().wait()
