"""One document from several: a config over the files that it `extends`, and `--set` over both."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from coldchain.config import filling, parsing
from coldchain.config.document import Keys, Node, Place, Problem, in_keyword_arguments
from coldchain.config.parsing import UnreadableError
from coldchain.config.schema import Config
from coldchain.core.values import did_you_mean, nearest

MAX_FILES = 16
SUFFIXES = (".yaml", ".yml")

_REPLACED_WHOLE = ("inputs", "outputs")  # their order and their number matter


def assemble(path: Path, overrides: Sequence[str], problems: list[Problem]) -> Node:
    document = _with_defaults(path, Place(Path()), (), [], problems)
    for override in overrides:
        document = _with_override(document, override, problems)
    return document


def _with_defaults(
    path: Path, named_at: Place, within: tuple[Path, ...], seen: list[Path], problems: list[Problem]
) -> Node:
    seen.append(path)
    if len(seen) > MAX_FILES:
        raise UnreadableError(named_at, f"A config may be made of at most {MAX_FILES} files.")
    try:
        document = parsing.read(path, problems)
    except (OSError, ValueError) as error:
        raise UnreadableError(named_at, _why_unreadable(path, error)) from None
    if path.resolve() in within:
        raise UnreadableError(named_at, f"'{path}' extends itself. Remove one `extends`.")
    if not isinstance(document.value, dict) and (document.given or not within):
        found = "is not a mapping" if document.given else "is empty"
        raise UnreadableError(document.place, f"This file {found}. A config has `name:`, `source:` and `targets:`.")

    own = {key: node for key, node in document.mapping.items() if key != "extends" and not _is_spare(key, node)}
    extends = document["extends"].with_scalars(lambda keys, node: filling.substituted(("extends",), node, problems))
    layers = Node({}, document.place)
    for parent in extends.value if isinstance(extends.value, list) else [extends] * extends.given:
        if not parent.text:
            raise UnreadableError(parent.place, "`extends` takes a file, or a list of files.")
        file = path.parent / filling.with_home(parent.text)
        layers = _merged(layers, _with_defaults(file, parent.place, (*within, path.resolve()), seen, problems), ())
    return _merged(layers, replace(document, value=own), ())


def _why_unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, IsADirectoryError):
        return f"The folder '{path}' has no config: no .yaml or .yml file whose name does not start with '_'."
    if isinstance(error, FileNotFoundError):
        neighbours = {file.name for suffix in SUFFIXES for file in path.parent.glob(f"*{suffix}")}
        match = nearest(path.name, neighbours, cutoff=0.7)
        return f"There is no config '{path}'.{did_you_mean(match and str(path.with_name(match)))}"
    return f"Cannot read '{path}': {getattr(error, 'strerror', error)}."


def _is_spare(key: str, node: Node) -> bool:
    """Whether a top-level key is there only to hold anchors. One that resembles an option is a misspelling."""
    holds_anchor = any(inner.anchored for _, inner in node.walk())
    return key.startswith("x-") or (holds_anchor and not nearest(key, Config.model_fields, cutoff=0.7))


def _merged(under: Node, over: Node, keys: Keys) -> Node:
    if not (isinstance(under.value, dict) and isinstance(over.value, dict)) or (keys and keys[-1] in _REPLACED_WHOLE):
        return over
    children = {key: _merged(under[key], node, (*keys, key)) for key, node in over.mapping.items()}
    return replace(over, value=_updated(under, keys, children))


def _updated(parent: Node, keys: Keys, children: dict[str, Node]) -> dict[str, Node]:
    """A null in place of a mapping removes it, which is how an inherited target is dropped."""
    return {
        key: child
        for key, child in (parent.mapping | children).items()
        if child.value is not None or not parent[key].mapping or in_keyword_arguments((*keys, key))
    }


def _with_override(document: Node, override: str, problems: list[Problem]) -> Node:
    path, equals, text = (part.strip() for part in override.partition("="))
    place = Place(document.place.folder, f"--set {path}")
    keys = tuple(path.split("."))
    try:
        if not equals or "" in keys or len(keys) > parsing.MAX_DEPTH:
            raise UnreadableError(place, "Write KEY.PATH=VALUE, as in --set targets.web.quantize=uint8.")
        if text.startswith(("[", "{", '"', "'", "!!")):
            value = parsing.parse(text, place, problems)
        else:  # the shell has delimited it already, so `*/5 * * * *` and `run #7` need no second pair of quotes
            value = Node(None if text in parsing.NULLS else text, place, written=text, bare=True)
        return _with_value(document, keys, 0, value)
    except UnreadableError as error:
        problems.append(error.problem)
        return document


def _with_value(node: Node, keys: tuple[str, ...], depth: int, value: Node) -> Node:
    if depth == len(keys):
        return value
    key = keys[depth]
    if isinstance(node.value, list):
        if key not in map(str, range(len(node.value))):
            where = ".".join(keys[:depth])
            raise UnreadableError(value.place, f"{where} is a list of {len(node.value)}, with no item '{key}'.")
        items = list(node.value)
        items[int(key)] = _with_value(items[int(key)], keys, depth + 1, value)
        return replace(node, value=items)
    parent = node if isinstance(node.value, dict) else Node({}, value.place)
    child = _with_value(parent[key], keys, depth + 1, value)
    return replace(parent, value=_updated(parent, keys[:depth], {key: child}))
