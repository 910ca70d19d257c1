"""Google Cloud Storage through gcsfs: what its failures mean, and its checksums."""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from coldchain.core.errors import ColdchainError, TransientError

GCSFS_HANDLES = (403, 404, 412, 416)  # without retrying
SAID = 300  # characters of an error that are shown


class StorageError(Exception):
    """Of a kind that gcsfs does not know, and so does not retry: each stage's policy decides on that."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status} {message}")
        self.status = status


class ChecksumError(TransientError):
    """The server refused an upload that reached it damaged."""


def connect() -> Any:
    import fsspec

    # gcsfs's default class first asks a gRPC service for the bucket's type, which emulators and proxies do not answer.
    from gcsfs.core import GCSFileSystem

    users = {key: value for name in ("gs", "gcs") for key, value in fsspec.config.conf.get(name, {}).items()}
    options = {"session_kwargs": users.get("session_kwargs", {}) | _session_options()}
    if os.environ.get("STORAGE_EMULATOR_HOST"):
        os.environ["GCSFS_NO_TELEMETRY"] = "1"  # its telemetry probes the metadata address
        options["token"] = "anon"
    return GCSFileSystem(use_listings_cache=False, **options)


def checksum(chunks: Iterable[bytes]) -> str:
    """CRC32C, as the service writes it."""
    import google_crc32c

    running = google_crc32c.Checksum()
    for chunk in chunks:
        running.update(chunk)
    return base64.b64encode(running.digest()).decode()


def checked(chunks: Iterable[bytes], info: Mapping[str, Any]) -> Iterator[bytes]:
    """An object's downloaded bytes. Raises at the end if they are not the ones that `info` describes."""
    import google_crc32c

    running = google_crc32c.Checksum()
    for chunk in chunks:
        running.update(chunk)
        yield chunk
    comparable = "crc32c" in info and info.get("contentEncoding") != "gzip"  # that is served decompressed
    if comparable and running.digest() != base64.b64decode(info["crc32c"]):
        raise TransientError(f"gs://{info['name']} arrived damaged, or changed while it was being read.")


@cache
def _session_options() -> dict[str, Any]:
    import aiohttp

    async def failed(_session: object, _context: object, event: Any) -> None:
        if isinstance(event.exception, aiohttp.ClientError):
            raise ConnectionError(f"{type(event.exception).__name__} from {event.url.host}") from None

    tracing = aiohttp.TraceConfig()
    tracing.on_request_exception.append(failed)
    return {"raise_for_status": _raise_for_status, "trace_configs": [tracing]}


async def _raise_for_status(response: Any) -> None:
    status = response.status
    if status < 400 or status in GCSFS_HANDLES:
        return
    said = (await response.read()).decode(errors="replace")
    if status == 410 and "upload_id" in response.url.query:
        raise FileNotFoundError("The upload's session is gone.")
    if status == 401 and re.search(r"authError|invalid[ \w]* credentials|expired", said, re.IGNORECASE):
        from gcsfs.core import GCSFileSystem

        GCSFileSystem.clear_instance_cache()  # so that the next attempt gets a new token
        raise TransientError(
            "Cloud Storage no longer took the access token (401). If this repeats, run "
            "`gcloud auth application-default login`, or correct GOOGLE_APPLICATION_CREDENTIALS."
        )
    if status in (400, 409) and re.search(r"match calculated CRC32C", said, re.IGNORECASE):
        raise ChecksumError("An upload reached Cloud Storage damaged, and was not stored.")
    if status == 400 and "requester pays" in said.lower():
        raise ColdchainError(
            "The bucket is requester-pays. Name the project to bill: "
            """FSSPEC_GS='{"requester_pays": "PROJECT"}'."""
        )
    if status == 400 and re.search(r"appendable|\bzonal\b", said, re.IGNORECASE):
        raise ColdchainError("The bucket is zonal (Rapid), which the JSON API cannot write to. Use a regional bucket.")
    message = re.search(r'"message":\s*"((?:[^"\\]|\\.)*)"', said)
    raise StorageError(status, (message[1] if message else said)[:SAID])
