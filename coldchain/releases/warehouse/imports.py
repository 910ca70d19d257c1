"""Which of a release's targets go to BigQuery, and under which names. Light to import."""

from typing import NamedTuple

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.releases.manifest import Manifest
from coldchain.targets import bigquery_names
from coldchain.targets.options import WarehouseTarget
from coldchain.targets.registry import FORMATS


class Origin(NamedTuple):
    """What BigQuery imports a model from."""

    model_type: str
    path: str


class Import(NamedTuple):
    target: str
    name: bigquery_names.ModelName
    origin: Origin


def models_of(config: Config) -> dict[str, bigquery_names.ModelName]:
    """By target."""
    return {
        name: bigquery_names.parse(each.bigquery)
        for name, each in config.targets.items()
        if isinstance(each, WarehouseTarget) and each.bigquery
    }


def model_types() -> dict[str, str]:
    """By format."""
    return {name: format.warehouse.model_type for name, format in FORMATS.items() if format.warehouse}


def imports_of(config: Config, manifest: Manifest, folder: str) -> list[Import]:
    """`folder` is the `bucket/path` that holds the release."""
    imports = possible_imports(config, manifest, folder)
    for target, name in models_of(config).items():
        if target not in (each.target for each in imports):
            raise ColdchainError(
                f"Release {manifest.release} has no target {target!r} that BigQuery could import as {name}. "
                f"Name another release, or leave that model as it is with `--set targets.{target}.bigquery=null`."
            )
    return imports


def possible_imports(config: Config, manifest: Manifest, folder: str) -> list[Import]:
    types = {name: model_types().get(target.format) for name, target in manifest.targets.items()}
    return [
        Import(target, name, Origin(model_type, f"gs://{folder}/{manifest.release}/{target}/*"))
        for target, name in models_of(config).items()
        if (model_type := types.get(target))
    ]
