"""Which of a release's targets go to BigQuery, and under which names. Light to import."""

from typing import NamedTuple

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.releases.manifest import Manifest
from coldchain.targets import bigquery_names
from coldchain.targets.options import WarehouseTarget

MODEL_TYPES = {"saved_model": "TENSORFLOW", "tflite": "TENSORFLOW_LITE"}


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
    targets = config.targets.items()
    return {
        name: bigquery_names.parse(each.bigquery)
        for name, each in targets
        if isinstance(each, WarehouseTarget) and each.bigquery
    }


def imports_of(config: Config, manifest: Manifest, folder: str) -> list[Import]:
    """`folder` is the `bucket/path` that holds the release."""
    imports = []
    for target, name in models_of(config).items():
        published = manifest.targets.get(target)
        if published is None or published.format not in MODEL_TYPES:
            raise ColdchainError(
                f"Release {manifest.release} has no target {target!r} that BigQuery could import as {name}. "
                f"Name another release, or leave that model as it is with `--set targets.{target}.bigquery=null`."
            )
        path = f"gs://{folder}/{manifest.release}/{target}/*"
        imports.append(Import(target, name, Origin(MODEL_TYPES[published.format], path)))
    return imports
