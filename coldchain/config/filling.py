"""What a document's scalars stand for: `${ENV}` values, absolute paths, and the types of keyword arguments."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from coldchain.config.document import Keys, Node, Problem, in_keyword_arguments
from coldchain.config.parsing import REFERENCE
from coldchain.core.values import CODE_REFERENCE

_ESCAPED_REFERENCE = re.compile(rf"(\$?){REFERENCE.pattern}")
_VARIABLE = re.compile(r"([A-Za-z_]\w*)(?::-(.*))?")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:(?=/|:)", re.IGNORECASE)

_LOCATIONS = (
    *(f"source.{kind}" for kind in ("checkpoint", "saved_model", "keras", "graph_def", "jax_export")),
    "publish.to",
    "assets",
)
_CODE_OR_FILES = ("source.model", "entry_points.*.model", "examples", "entry_points.*.examples")
_IMAGES = ("examples.images", "entry_points.*.examples.images")

# YAML 1.1's booleans, so that `train: no` is not a true string, and YAML 1.2's numbers, so that `1e-3` is one.
_TYPES: dict[str, Any] = {
    r"(?i)true|yes|on": lambda text: True,
    r"(?i)false|no|off": lambda text: False,
    r"None|null": lambda text: None,
    r"[-+]?[0-9]{1,100}(_[0-9]{3}){0,30}": int,
    r"0x[0-9a-fA-F]+|0o[0-7]+": lambda text: int(text, 0),
    r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?": float,
    r"(?i)[-+]?\.inf|\.nan": lambda text: float(text.replace(".", "")),
}


def fill(document: Node, problems: list[Problem]) -> Node:
    document = document.with_scalars(lambda keys, node: substituted(keys, node, problems))
    return document.with_scalars(_meaning)


def substituted(keys: Keys, node: Node, problems: list[Problem]) -> Any:
    """The scalar with the environment's values in it. They are never parsed as YAML."""

    def value_of(reference: re.Match[str]) -> str:
        if reference[1]:
            return reference[0][1:]
        if not (variable := _VARIABLE.fullmatch(reference[2])):
            text = f"'{reference[0]}' is not a reference. Write ${{NAME}} or ${{NAME:-default}}."
        elif (value := os.environ.get(variable[1]) or variable[2]) is not None:
            return value
        else:
            name = variable[1]
            text = f"The environment variable {name} has no value. Set it, or write ${{{name}:-default}}."
        problems.append(Problem(node.place, keys, text))
        return reference[0]

    if node.written is None or not node.text:
        return node.value
    return _ESCAPED_REFERENCE.sub(value_of, node.text) or (None if node.bare else "")


def with_home(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (Path raises on `~draft.yaml`, which names no user)


def _meaning(keys: Keys, node: Node) -> Any:
    if not node.text:
        return node.value
    if in_keyword_arguments(keys):
        readers = (read for pattern, read in _TYPES.items() if node.bare and re.fullmatch(pattern, node.text))
        return next(readers, str)(node.text)
    text = node.text.strip()
    if _is_among(keys, _CODE_OR_FILES) and (code := CODE_REFERENCE.fullmatch(text)):
        return f"{_module(code['module'], node.place.folder)}:{code['name']}"
    return _absolute(text, node.place.folder) if _is_among(keys, _LOCATIONS + _CODE_OR_FILES + _IMAGES) else text


def _module(module: str, folder: Path) -> str:
    """A module beside the config is found there, as it would be beside a script."""
    if module.endswith(".py"):
        return _absolute(module, folder)
    stem = folder.joinpath(*module.split("."))
    return next(filter(os.path.isfile, (f"{stem}/__init__.py", f"{stem}.py")), module)


def _is_among(keys: Keys, patterns: tuple[str, ...]) -> bool:
    option = ".".join(key for key in keys if isinstance(key, str))
    return any(fnmatchcase(option, pattern) for pattern in patterns)


def _absolute(location: str, folder: Path) -> str:
    if scheme := _SCHEME.match(location):
        return scheme[0].lower() + location[scheme.end() :]
    return location and os.path.normpath(folder / with_home(location))
