"""Failures that people can act on. Each message names the cause and the fix, and no traceback is shown."""

import errno
from collections.abc import Iterator

from coldchain.core.redaction import redact


class ColdchainError(Exception):
    """The job cannot succeed as it stands, so it is not retried."""


class ConfigError(ColdchainError):
    """Bad usage or a bad config: the command exits with 2."""


class UnsupportedError(ColdchainError):
    """The model needs a primitive, op or type that coldchain or a runtime does not have."""


class GateError(ColdchainError):
    """A converted model was stopped before publishing."""


class TransientError(ColdchainError):
    """Another attempt may succeed: the network failed, a server was busy or a worker was killed."""


# By name, because importing every HTTP client to name its classes would take a second.
NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "Timeout", "gaierror", "IncompleteRead", "ChunkedEncodingError"),
    *("ClientConnectionError", "ClientPayloadError", "TransportError", "ChecksumError"),
}


def explain(error: BaseException) -> ColdchainError:
    """The same failure as one of ours, without secrets, and light enough to send between processes."""
    if isinstance(error, ColdchainError):
        kind = next(base for base in type(error).__mro__ if base.__module__ == ColdchainError.__module__)
        return kind(redact(str(error)))  # type: ignore[no-any-return]
    for cause in _causes(error):
        words = redact(f"{type(cause).__name__}: {cause}")
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return ColdchainError(
                f"The disk is full ({words}). Free some space, with `coldchain cache prune` for example, "
                "or set COLDCHAIN_HOME to a larger disk, and run again."
            )
        if _may_pass(cause):
            return TransientError(f"The network or a server failed ({words}). Run again when it is back.")
    words = redact(f"{type(error).__name__}: {error}")
    if isinstance(error, OSError):
        return ColdchainError(f"{words}. Check the path and its permissions.")
    if isinstance(error, MemoryError):
        return ColdchainError(f"Out of memory ({words}). Use smaller inputs, or a machine with more memory.")
    return ColdchainError(f"Unexpected {words}\nThis may be a fault in coldchain: --verbose shows where it arose.")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _may_pass(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    places = ((error, "status"), (error, "code"), (response, "status_code"))  # each client has its own
    status = next((found for owner, name in places if isinstance(found := getattr(owner, name, None), int)), 0)
    busy = status in (408, 429) or 500 <= status < 600
    return busy or any(base.__name__ in NETWORK_ERRORS for base in type(error).__mro__)
