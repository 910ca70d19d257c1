"""`coldchain serve`."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldchain.cli.run import Configs, Overrides
from coldchain.core.errors import ConfigError

if TYPE_CHECKING:
    from coldchain.config.schema import Config


def serve(
    configs: Configs,
    overrides: Overrides = None,
    with_rollback: Annotated[
        bool, typer.Option("--with-rollback", help="Also offer each model's rollback and promote in the UI.")
    ] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For the server that starts when PREFECT_API_URL is not set.")
    ] = 4200,
) -> None:
    """Release models on their schedules, and on request from the Prefect UI."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _serve(_loadable(configs, overrides or []), overrides or [], with_rollback, port)
    print("Stopped.")


def _serve(configs: "dict[Path, Config]", overrides: list[str], with_rollback: bool, port: int) -> None:
    from coldchain.core.redaction import redact
    from coldchain.flows import server, serving

    served = [each for file in configs for each in serving.deployments(file, configs[file], overrides, with_rollback)]
    with server.connected(port) as address, serving.registered(served) as runners:
        for config in configs.values():
            when = f"{config.schedule.cron} ({config.schedule.timezone})" if config.schedule else "on request only"
            print(f"{config.name}: {when}")
        print(f"Prefect UI: {redact(address)}\nCtrl-C stops serving and pauses the schedules.", flush=True)
        serving.run(runners)


def _loadable(patterns: list[str], overrides: list[str]) -> "dict[Path, Config]":
    """A bad config is reported, and does not stop the others."""
    from coldchain.config import loading

    configs: dict[Path, Config] = {}
    for file in loading.find(patterns):
        try:
            config = loading.load(file, overrides)
            if twin := next((other for other in configs if configs[other].name == config.name), None):
                raise ConfigError(f"{twin} is also named {config.name}. Give each model a name of its own.")
            configs[file] = config
        except ConfigError as error:
            print(f"Not serving {file}:\n{error}", file=sys.stderr)
    if not configs:
        raise ConfigError("There is no config to serve.")
    return configs
