"""The one place where a path or URL becomes a filesystem."""

from typing import Any

from coldchain.core.errors import ConfigError
from coldchain.core.redaction import redact
from coldchain.store import cloud_storage


def open_url(url: str) -> tuple[Any, str]:
    """An fsspec filesystem that remembers no earlier listing, and the URL's path within it."""
    import fsspec

    if url.startswith(("gs://", "gcs://")):
        return cloud_storage.connect(), url.partition("://")[2].rstrip("/")
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"{redact(url)} cannot be opened: {redact(str(error))}. Correct the URL, or install its fsspec package."
        ) from error
    filesystem.invalidate_cache()
    return filesystem, path


def is_local(filesystem: Any) -> bool:
    return "file" in filesystem.protocol if isinstance(filesystem.protocol, tuple) else filesystem.protocol == "file"


def is_cloud_storage(filesystem: Any) -> bool:
    return "gs" in filesystem.protocol
