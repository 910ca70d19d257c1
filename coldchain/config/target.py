"""The options that targets of every format share."""

from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, model_validator

from coldchain.config.values import Ratio, Seconds, Size


@dataclass(frozen=True)
class UnknownKey:
    """Stands for the value of a key that does not exist, and carries the valid keys into pydantic's error."""

    valid: tuple[str, ...]


class Options(BaseModel):
    """A mapping in the config. Each option's docstring is its description in the docs and the JSON Schema."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_it(cls, given: Any) -> Any:
        """An option without a value takes its default."""
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        return {
            key: _as_meant(value, fields[key].annotation) if key in fields else UnknownKey(tuple(fields))
            for key, value in given.items()
            if value is not None or key not in fields
        }


def _as_meant(value: Any, annotation: Any) -> Any:
    """A choice may be in any letter case, and one item may stand for a list of one."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return _as_meant(value, arguments[0])
    if origin is dict and isinstance(value, dict):
        return {key: _as_meant(item, arguments[1]) for key, item in value.items()}
    if origin is list:
        return [_as_meant(item, arguments[0]) for item in (value if isinstance(value, list | tuple) else [value])]
    return value.lower() if origin is Literal and isinstance(value, str) else value


class Target(Options):
    format: str
    quantize: str = "none"
    max_error: Ratio | None = Field(None, gt=0)
    """Largest error, relative to what an output varies by. Default: 1e-4 unquantized, 1e-2 for 16 bits, 5e-2 for 8."""
    max_kl: Ratio | None = Field(None, gt=0)
    """Largest mean KL divergence from the source, in nats, over rows of logits or probabilities."""
    mixed_precision: bool = True
    """When `quantize` misses its budget, keep the layers at fault at higher precision."""
    max_memory: Size | None = Field(None, gt=0)
    """Most resident memory that loading and running the model may add, such as `250MB`."""
    max_size: Size | None = Field(None, gt=0)
    """Largest total size of the target's files, such as `20MB`."""
    max_latency: Seconds | None = Field(None, gt=0)
    """Longest time for one call on the validating machine, in seconds, or with a unit such as `50ms`."""
    min_agreement: Ratio | None = Field(None, ge=0, le=1)
    """Least share of rows whose top class is the source model's."""
    min_accuracy: Ratio | None = Field(None, ge=0, le=1)
    """Least share of rows whose top class is their label. Needs `labels`."""


class WarehouseTarget(Target):
    """A target in a format that BigQuery can import."""

    bigquery: str | None = None
    """Also import the model into BigQuery as `project.dataset.model`. Needs a `gs://` destination."""
