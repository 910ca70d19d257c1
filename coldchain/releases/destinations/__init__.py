"""The folder that holds one model's releases, on each kind of storage."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from coldchain.config.schema import Config, RetryPolicy
from coldchain.core.errors import ColdchainError, ConfigError, explain
from coldchain.core.redaction import redact
from coldchain.core.retrying import with_retries
from coldchain.releases.destinations.base import Destination
from coldchain.releases.destinations.gcs import Bucket
from coldchain.releases.destinations.local import Folder
from coldchain.releases.destinations.s3 import S3Bucket
from coldchain.store.filesystems import is_cloud_storage, is_local, open_url

T = TypeVar("T")

POLICY = RetryPolicy(retries=5, retry_delay=2, timeout=3600)


def with_destination(config: Config, work: Callable[[Destination], T]) -> T:
    """For commands that are not stages. They retry as the publish stage does."""

    def attempt() -> T:
        with opened(config) as destination:
            return work(destination)

    return with_retries(attempt, POLICY.with_choices(config.stages.get("publish")).delays)


@contextmanager
def opened(config: Config) -> Iterator[Destination]:
    """`<publish.to>/<name>`. Within the block, its failures are explained."""
    if config.publish is None:
        raise ConfigError(f"The config of {config.name} has no destination. Add `publish: {{to: PATH_OR_URL}}`.")
    url = f"{redact(config.publish.to).rstrip('/')}/{config.name}"
    try:
        filesystem, path = open_url(config.publish.to)
        yield _kind(filesystem)(filesystem, f"{path.rstrip('/')}/{config.name}", url)
    except ColdchainError:
        raise
    except Exception as error:
        raise _explained(error, url) from error


def _kind(filesystem: Any) -> type[Destination]:
    if is_local(filesystem):
        return Folder
    if is_cloud_storage(filesystem):
        return Bucket
    return S3Bucket if "s3" in filesystem.protocol else Destination


def _explained(error: Exception, url: str) -> ColdchainError:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ColdchainError(
            f"The disk is full, so {url} could not be written. The live release is as it was. "
            "Free some space and run again: the finished stages are cached."
        )
    if getattr(error, "status", None) == 401 or str(error).startswith("Forbidden"):  # as gcsfs has a 403
        return ColdchainError(
            f"Access to {url} was refused: {redact(str(error))}\nRun `gcloud auth application-default login` or set "
            "GOOGLE_APPLICATION_CREDENTIALS, for an account that may list, read, create and delete objects there."
        )
    return explain(error)
