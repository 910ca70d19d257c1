"""The one place where a path or URL becomes a filesystem."""

import os
from functools import cache
from typing import Any

from coldchain.core.errors import ConfigError
from coldchain.core.redaction import redact


def open_url(url: str) -> tuple[Any, str]:
    """An fsspec filesystem that remembers no earlier listing, and the URL's path within it."""
    import fsspec

    if url.startswith(("gs://", "gcs://")):
        return _cloud_storage(), url.partition("://")[2].rstrip("/")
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


def _cloud_storage() -> Any:
    if not os.environ.get("STORAGE_EMULATOR_HOST"):
        return _cloud_storage_class()(use_listings_cache=False)
    os.environ["GCSFS_NO_TELEMETRY"] = "1"  # its telemetry probes the metadata address
    return _cloud_storage_class()(use_listings_cache=False, token="anon")


@cache
def _cloud_storage_class() -> Any:
    # gcsfs's default class first asks a gRPC service for the bucket's type, which emulators and proxies do not answer.
    from gcsfs.core import GCSFileSystem

    class OneAttempt(GCSFileSystem):  # type: ignore[misc]
        """Each stage's policy decides on retries. gcsfs's own six are fixed by a decorator."""

        _request = GCSFileSystem._request.__wrapped__
        _get_file_request = GCSFileSystem._get_file_request.__wrapped__
        _get_file_concurrent = GCSFileSystem._get_file_concurrent.__wrapped__

    return OneAttempt
