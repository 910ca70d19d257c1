"""BigQuery's model names. Light to import, so that a config can be checked without the client."""

import re
from typing import NamedTuple

_STAGING = "_staging_"
_NAME = re.compile(r"(.*)\.([^.]*)\.([^.]*)")
# BigQuery allows 1024 characters; a model's staging name needs some of them.
_PARTS = {
    "project": (r"([a-z0-9][a-z0-9.-]{0,252}:)?[a-z][a-z0-9-]{0,62}", "lower-case letters, digits and hyphens"),
    "dataset": (r"\w{1,1024}", "up to 1024 letters, digits and underscores"),
    "model": (r"\w{1,1000}", "up to 1000 letters, digits and underscores"),
}


class ModelName(NamedTuple):
    project: str
    dataset: str
    model: str

    def __str__(self) -> str:
        return ".".join(self)

    def staging(self, release: str) -> "ModelName":
        """The same for every attempt, so that a retry clears away what a killed one left."""
        return self._replace(model=f"{self.model}{_STAGING}{release}")


def parse(text: str) -> ModelName:
    """Raises ValueError, as config validators do."""
    match = _NAME.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a BigQuery model name. Write it as project.dataset.model")
    for part, (kind, (pattern, allowed)) in zip(match.groups(), _PARTS.items(), strict=True):
        if not re.fullmatch(pattern, part, re.ASCII):
            raise ValueError(f"{part!r} is not a BigQuery {kind} name. Use {allowed}")
    return ModelName(*match.groups())
