"""The files that go with a model, such as its tokenizer and labels."""

import unicodedata
from functools import partial
from pathlib import Path

from coldchain.config.schema import Config
from coldchain.core.errors import ConfigError
from coldchain.core.records import Files, Snapshot
from coldchain.core.redaction import redact
from coldchain.sources import fetching
from coldchain.sources.listing import Entry, look_up
from coldchain.store import cache
from coldchain.store.filesystems import is_local, open_url


def fetch(config: Config) -> Files:
    """By their paths within `assets/`: a file under its name, and a folder with its name and all within it."""
    found: Files = {}
    origins: dict[str, str] = {}
    for url in dict.fromkeys(config.assets):
        if config.publish and "://" not in url and Path(config.publish.to).is_relative_to(url):
            raise ConfigError(f"The asset {url} holds the releases themselves. Name the files within it instead.")
        for name, blob in _fetched(url).items():
            on_disk = unicodedata.normalize("NFC", name.partition("/")[0]).casefold()
            if origins.setdefault(on_disk, url) != url:
                raise ConfigError(
                    f"The assets {redact(origins[on_disk])} and {redact(url)} would both be "
                    f"assets/{name.partition('/')[0]}. Rename one, or name the folders that hold them."
                )
            found[name] = blob
    return dict(sorted(found.items()))


def _fetched(url: str) -> Files:
    with fetching.explained(url):
        listed = _listed(url)
        version = fetching.version_of(listed)
        download = partial(_download, url, listed, version)
        # A local file is read every time, since a timestamp can miss a quick edit.
        reusable = version and not is_local(open_url(url)[0])
        return (cache.remember((url, version), Snapshot, download) if reusable else download()).files


def _download(url: str, listed: dict[str, Entry], version: str | None) -> Snapshot:
    snapshot = fetching.download(listed)
    if fetching.version_of(_listed(url)) != version:
        raise fetching.changed(url)
    return snapshot


def _listed(url: str) -> dict[str, Entry]:
    """Hidden files within a folder, such as `.env` and `.git`, are not for publishing."""
    files = {name: entry for name, entry in look_up(*open_url(url)).files().items() if "/." not in name}
    if not files:
        raise ConfigError(f"The asset {redact(url)} holds no files. Correct it, or remove it from `assets`.")
    if odd := [name for name in files if "\\" in name or not name.isprintable()]:
        raise ConfigError(f"The asset {odd[0]!r} has a backslash or a control character in its name. Rename it.")
    return files
