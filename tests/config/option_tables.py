"""The tables of docs/configuration.md, from the config's types. Run this file to bring the page up to date."""

import json
from pathlib import Path

from coldchain.config.json_schema import json_schema
from coldchain.config.schema import sections
from coldchain.targets.options import Target

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
MARKER = "<!-- Generated from here on by `python tests/config/option_tables.py`. -->\n"
UNDESCRIBED = {"format": "What to write. It decides which other keys the target takes."}
WORDS = {"string": "text", "integer": "integer", "number": "number", "boolean": "true or false", "object": "mapping"}


def kind(schema):
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    if "anyOf" in schema:
        first, *others = [option for option in schema["anyOf"] if option.get("type") != "null"]
        if first.get("type") == "array":
            return kind(first)
        return " or ".join(dict.fromkeys(kind(option) for option in (first, *others)))
    if schema.get("type") == "array":
        return f"list of {kind(schema['items'])}"
    return "mapping" if "$ref" in schema else schema.get("title") or WORDS[schema["type"]]


def default(field):
    if field.is_required():
        return "required"
    value = float(f"{field.default:.6g}") if isinstance(field.default, float) else field.default
    return "" if value in (None, [], {}) else "`{}`".format(json.dumps(value).strip('"'))


def table(title, options, names, properties):
    rows = [
        f"| `{name}` | {kind(properties[name])} | {default(options.model_fields[name])} | "
        f"{' '.join(properties[name].get('description', UNDESCRIBED.get(name)).split())} |"
        for name in names
    ]
    heading = title if title.startswith("`") else title[0].upper() + title[1:]
    return "\n".join([f"### {heading}", "", "| Key | Value | Default | Meaning |", "|---|---|---|---|", *rows, ""])


def tables():
    schema = json_schema()
    shared = [name for name in Target.model_fields if name not in ("format", "quantize")]
    parts = {}
    for title, options in sections().items():
        properties = schema["$defs"].get(options.__name__, schema)["properties"]
        names = list(options.model_fields)
        if issubclass(options, Target):
            parts.setdefault("shared", table("every target", options, shared, properties))
            names = [name for name in names if name not in shared]
        parts[title] = table(title, options, names, properties)
    return "\n".join(parts.values())


def current_page():
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + tables()


if __name__ == "__main__":
    PAGE.write_text(current_page())
