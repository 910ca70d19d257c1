"""The base of the small immutable values that stages pass to each other and keep in the cache."""

import hashlib
from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints
from pydantic_core import to_json

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Record(BaseModel):
    # Errors can be infinite, and JSON has no number for that.
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")


class Blob(Record):
    """Bytes in the store, named by their SHA-256."""

    digest: Digest
    size: int


Files = dict[str, Blob]
"""A folder in the store, by relative POSIX path."""


def digest_of(*parts: object) -> str:
    """The SHA-256 of any mix of records and JSON values."""
    return hashlib.sha256(to_json(parts, inf_nan_mode="strings")).hexdigest()
