"""A published release, served to a browser on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coldchain.config.loading import load
from coldchain.core.errors import ColdchainError, ConfigError, explain
from coldchain.core.redaction import redact
from coldchain.releases import manifest
from coldchain.releases.history import Pointer
from coldchain.store.filesystems import is_local, open_url
from coldchain.store.home import scratch
from coldchain.targets.tfjs import packages
from coldchain.targets.web.serving import Site


def locate(place: str, overrides: Sequence[str]) -> str:
    """Where a config publishes its model. Any other place stays as it is."""
    if Path(place).suffix.lower() not in (".yaml", ".yml"):
        return place
    config = load(Path(place), list(overrides))
    if config.publish is None:
        raise ConfigError(f"{place} has no destination, so it has no release. Add `publish: {{to: PATH_OR_URL}}`.")
    return f"{config.publish.to.rstrip('/')}/{config.name}"


@contextmanager
def serving(url: str, port: int) -> Iterator[str]:
    """Serves the release at `url`, or the live one among those there. Yields the page's address."""
    with scratch() as copy:
        try:
            folder = _on_disk(url, copy)
        except FileNotFoundError:
            raise ColdchainError(
                f"No release is at {redact(url)}. Publish one with `coldchain run`, "
                "or name a folder that holds manifest.json or latest.json."
            ) from None
        except Exception as error:
            raise explain(error) from error
        try:
            site = Site(packages.SCRIPTS / "preview.html", packages.served() | {"release": folder}, port)
        except OSError as error:
            raise ColdchainError(f"Port {port} cannot be used: {error.strerror}. Choose another `--port`.") from None
        with site:
            yield site.url


def _on_disk(url: str, copy: Path) -> Path:
    filesystem, path = open_url(url)
    path = _live(filesystem, path.rstrip("/"))
    described = filesystem.cat_file(f"{path}/manifest.json")
    release = manifest.parse(described)
    if is_local(filesystem):
        return Path(path)
    (copy / "manifest.json").write_bytes(described)
    web = {name: target for name, target in release.targets.items() if target.format == "tfjs"}
    for file in ("report.html", *(f"{name}/{file}" for name, target in web.items() for file in target.files)):
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        filesystem.get_file(f"{path}/{file}", str(copy / file))
    return copy


def _live(filesystem: Any, path: str) -> str:
    if not filesystem.exists(f"{path}/latest.json"):
        return path
    try:
        return f"{path}/{Pointer.model_validate_json(filesystem.cat_file(f'{path}/latest.json')).release}"
    except ValidationError:
        raise ColdchainError("latest.json is damaged. Run the config to restore it, or name a release.") from None
