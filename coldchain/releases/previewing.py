"""A release, or what a run left unpublished, served to a browser on this machine."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from coldchain.config.layering import SUFFIXES
from coldchain.config.loading import load
from coldchain.core.errors import ColdchainError, ConfigError, explain
from coldchain.core.records import Blob
from coldchain.core.redaction import redact
from coldchain.releases import manifest
from coldchain.releases.history import Pointer
from coldchain.store import blobs
from coldchain.store.filesystems import is_local, open_url
from coldchain.store.home import scratch
from coldchain.targets.tfjs import packages as tfjs_packages
from coldchain.targets.tflite import packages as litert_packages
from coldchain.targets.web.serving import Site

PAGES = Path(__file__).parent / "preview"
DEEPEST = 2  # a target's file, below its release


def locate(place: str, overrides: Sequence[str]) -> str:
    """Where a config publishes its model. Any other place stays as it is."""
    if Path(place).suffix.lower() not in SUFFIXES:
        return place
    config = load(Path(place), overrides)
    if config.publish is None:
        raise ConfigError(f"{place} has no destination, so it has no release. Add `publish: {{to: PATH_OR_URL}}`.")
    return f"{config.publish.to.rstrip('/')}/{config.name}"


@contextmanager
def serving(url: str, port: int) -> Iterator[str]:
    """Serves the release that `url` lies in, or the live one among those there. Yields the page's address."""
    with ExitStack() as exits:
        try:
            folders = _folders(url, exits)
        except (FileNotFoundError, NotADirectoryError):
            raise ColdchainError(
                f"No release is at {redact(url)}. Publish one with `coldchain run`, "
                "or name a folder, a target or a report that a run printed."
            ) from None
        except Exception as error:
            raise explain(error) from error
        try:
            site = exits.enter_context(Site(PAGES / "page.html", folders, port))
        except OSError as error:
            raise ColdchainError(f"Port {port} cannot be used: {error.strerror}. Choose another `--port`.") from None
        yield site.url


def _folders(url: str, exits: ExitStack) -> dict[str, Path]:
    filesystem, asked = open_url(url)
    path = _release_around(filesystem, asked.rstrip("/"))
    release = manifest.parse(filesystem.cat_file(f"{path}/manifest.json"))
    named = asked.removeprefix(path).strip("/").partition("/")[0]
    targets = [name for name, target in release.targets.items() if target.runs_in_browser]
    targets.sort(key=lambda name: name != named)
    files = {path: file for path, file in release.files.items() if path.partition("/")[0] in targets}
    # A run's own folder has only its manifest and its report. Its targets' files are in the store.
    is_a_runs = is_local(filesystem) and not any(Path(path, name).exists() for name in release.targets)
    if is_a_runs:
        stored = {name: Blob(digest=file.sha256, size=file.size) for name, file in files.items()}
        folder = exits.enter_context(blobs.checkout(stored))
        if not all(map(blobs.claim, stored.values())):
            raise ColdchainError(f"That run's files have left the cache. Run it again, or open {path}/report.html.")
    else:
        folder = Path(path) if is_local(filesystem) else exits.enter_context(scratch())
    if folder != Path(path):
        for file in ("manifest.json", "report.html", *(() if is_a_runs else files)):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            filesystem.get_file(f"{path}/{file}", str(folder / file))

    chosen = exits.enter_context(scratch())
    standing = "release" if not is_a_runs else "candidate" if release.passed else "stopped candidate"
    (chosen / "targets.json").write_text(json.dumps({"targets": targets, "standing": standing}))
    formats = {release.targets[name].format for name in targets}
    return {
        "release": folder,
        "preview": PAGES,
        "chosen": chosen,
        **(tfjs_packages.served() if "tfjs" in formats else {}),
        **({"litert": litert_packages.setup()} if "tflite" in formats else {}),
    }


def _release_around(filesystem: Any, path: str) -> str:
    if filesystem.exists(f"{path}/latest.json"):
        try:
            return f"{path}/{Pointer.model_validate_json(filesystem.cat_file(f'{path}/latest.json')).release}"
        except ValidationError:
            raise ColdchainError("latest.json is damaged. Run the config to restore it, or name a release.") from None
    if PurePosixPath(path).name == "latest.json":
        return _release_around(filesystem, path.rpartition("/")[0])
    for depth in range(DEEPEST + 1):
        folder = path.rsplit("/", depth)[0]
        if filesystem.exists(f"{folder}/manifest.json") and (not depth or filesystem.exists(path)):
            return folder
    raise FileNotFoundError(path)
