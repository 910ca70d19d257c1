"""Failures that people can act on. Each message names the cause and the fix, and no traceback is shown."""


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
