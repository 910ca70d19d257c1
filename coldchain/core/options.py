"""The base of every mapping in the config."""

from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, model_validator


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
