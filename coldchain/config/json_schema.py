"""The config's JSON Schema, for completion and checking in editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from coldchain.config.schema import sections, target_options

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "le": "maximum"}


class _AsPeopleWriteIt(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def list_schema(self, schema: core_schema.ListSchema) -> JsonSchemaValue:
        array = super().list_schema(schema)
        return {"anyOf": [array, array["items"]]}

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        # Behind a validator that reads units, pydantic gives a bound its Python name.
        return {_BOUNDS.get(key, key): value for key, value in super().generate_inner(schema).items()}


def json_schema() -> dict[str, Any]:
    """No key is required, since it may come from `extends`, and a file of shared defaults is partial too."""
    models = [(options, "validation") for options in sections().values()]
    definitions = models_json_schema(models, schema_generator=_AsPeopleWriteIt)[1]["$defs"]  # type: ignore[arg-type]
    for definition in definitions.values():
        definition.pop("required", None)

    group = {"type": "object", "additionalProperties": _reference("InputOrGroup")}
    definitions["InputOrGroup"] = {"anyOf": [_reference("Input"), group]}
    for owner in ("Config", "EntryPoint"):
        definitions[owner]["properties"]["inputs"] |= group

    config: dict[str, Any] = definitions.pop("Config")
    config["properties"]["targets"]["additionalProperties"] = _target()
    config["properties"]["extends"] = {
        "description": "Files of shared defaults. Later ones win, and this file wins over them all.",
        "type": ["string", "array"],
        "items": {"type": "string"},
    }
    return config | {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": "coldchain config",
        "patternProperties": {"^x-": {"description": "Ignored: a place for YAML anchors."}},
        "$defs": definitions,
    }


def _target() -> dict[str, Any]:
    formats = target_options()
    return {
        "type": ["object", "null"],
        "properties": {"format": {"enum": list(formats)}},
        "allOf": [
            {
                "if": {"type": "object", "properties": {"format": {"const": name}}, "required": ["format"]},
                "then": _reference(options.__name__),
            }
            for name, options in formats.items()
        ],
    }


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}
