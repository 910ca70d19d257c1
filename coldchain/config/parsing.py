"""YAML text to a document. It is built from the parser's events, so a bomb is refused before it expands."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from coldchain.config.document import Keys, Node, Place, Problem

MAX_BYTES = 1_000_000
MAX_VALUES = 20_000
MAX_DEPTH = 32

NULLS = ("", "~", "null", "Null", "NULL")
REFERENCE = re.compile(r"\$\{([^{}\n]{0,1000})\}")

# YAML would end `{to: ${OUT}/models}` at the first brace, so a reference is parsed as private-use characters.
_MASK = {ord(character): 0xF0000 + ord(character) for character in "{}[],:#?"}
_UNMASK = {masked: character for character, masked in _MASK.items()}
_PLAIN_TAGS = {
    None,
    "!",
    *(f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "bool", "null", "map", "seq")),
}
_PASTED_SPACES = re.compile(r"(?:^|(?<=[:,]))[ \xa0]+", re.MULTILINE)  # web pages give no-break spaces
_TOO_DEEP = f"A config may nest at most {MAX_DEPTH} levels deep."
_HINTS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^```": "Remove the Markdown fence.",
    r"[:,\[] *[*@%`]": "Put a value that starts with *, @, % or ` in quotes.",
    r'"[^"]*\\': "Put a value that has a backslash in single quotes.",
    r"^\s*[\w-]+(:[^\s/]| *=)": "Write `key: value`, with a colon and a space.",
    "": "Check the indentation, brackets and quotes here and just above.",
}


class UnreadableError(Exception):
    """A problem past which the rest of the config cannot be understood."""

    def __init__(self, place: Place, text: str) -> None:
        self.problem = Problem(place, (), text)


def read(path: Path, problems: list[Problem]) -> Node:
    place = Place(path.absolute().parent.resolve(), str(path))
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UnreadableError(place, f"A config may have at most {MAX_BYTES:,} bytes. Is this the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableError(replace(place, line=line), "This is not UTF-8 text. Save the file as UTF-8.") from None
    return parse(text, replace(place, line=1), problems)


def parse(text: str, place: Place, problems: list[Problem]) -> Node:
    """A repeated key or an unknown tag is added to `problems`, and parsing goes on."""
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    masked = REFERENCE.sub(lambda reference: reference[0].translate(_MASK), text)
    try:
        return _Builder(yaml.parse(masked, yaml.CSafeLoader), place, problems).document()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # the scanner reads ahead, and can meet its own limit first
            raise UnreadableError(place, _TOO_DEEP) from None
        # An open bracket or quote is noticed only later: the line to fix is where it opened.
        unclosed = re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if unclosed else error.problem_mark
        lines = text.splitlines()
        index = min(mark.line if mark else 0, len(lines) - 1)
        hint = next(hint for pattern, hint in _HINTS.items() if re.search(pattern, lines[index][:1000]))
        raise UnreadableError(_on_line(place, index), f"This is not valid YAML: {error.problem}. {hint}") from None
    except yaml.reader.ReaderError as error:
        index = masked.encode().count(b"\n", 0, error.position)
        raise UnreadableError(_on_line(place, index), "This line has a control character. Remove it.") from None


def _on_line(place: Place, index: int) -> Place:
    return place if place.line is None else replace(place, line=index + 1)


class _Builder:
    def __init__(self, events: Iterator[Any], place: Place, problems: list[Problem]) -> None:
        self.events = events
        self.place = place
        self.problems = problems
        self.anchors: dict[str, Node] = {}
        self.values = 0
        self.characters = 0

    def document(self) -> Node:
        documents = [self.node(next(self.events), ()) for e in self.events if isinstance(e, yaml.DocumentStartEvent)]
        first, *others = [document for document in documents if document.value is not None] or [Node(None, self.place)]
        if others:
            raise UnreadableError(others[0].place, "A file holds one config. Move what follows `---` to another.")
        return first

    def node(self, event: Any, keys: Keys) -> Node:
        place = _on_line(self.place, event.start_mark.line)
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), place, keys)
        self.count(place, len(keys), getattr(event, "value", ""))
        if event.tag not in _PLAIN_TAGS:
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            self.problems.append(Problem(place, keys, f"The tag '{tag}' is not supported. Write a plain value."))
        if isinstance(event, yaml.ScalarEvent):
            text = event.value.translate(_UNMASK)
            bare = not event.style if event.tag is None else not event.tag.endswith(("str", "!"))
            node = Node(None if bare and text in NULLS else text, place, written=text, bare=bare)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self.node(item, (*keys, index)) for index, item in enumerate(self.until_end())], place)
        else:
            node = Node(self.mapping(keys), place)
        if event.anchor:
            node = self.anchors[event.anchor] = replace(node, anchored=True)
        return node

    def mapping(self, keys: Keys) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        own: dict[str, Place] = {}
        for event in self.until_end():
            key = self.node(event, (*keys, ""))
            if key.written is None:
                raise UnreadableError(key.place, "A key must be a word, not a list or a mapping.")
            name = key.written
            value = replace(self.node(next(self.events), (*keys, name)), place=key.place)
            if name == "<<" and key.bare:
                for merged in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(merged.value, dict):
                        self.problems.append(Problem(key.place, keys, "'<<' merges a mapping, as in `<<: *shared`."))
                    entries |= {name: node for name, node in merged.mapping.items() if name not in entries}
            elif name in own:
                first = f" (first on line {own[name].line})" if own[name].line else ""
                self.problems.append(Problem(key.place, keys, f"The key '{name}' is repeated{first}. Keep one."))
            else:
                own[name], entries[name] = key.place, value
        return entries

    def alias(self, name: str, place: Place, keys: Keys) -> Node:
        if name not in self.anchors:
            raise UnreadableError(place, f"'*{name}' needs an anchor '&{name}' on a value that ends above it.")
        for inner, node in self.anchors[name].walk(keys):
            self.count(place, len(inner), node.text + "".join(node.mapping))
        return replace(self.anchors[name], anchored=False)

    def until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def count(self, place: Place, depth: int, text: str) -> None:
        self.values += 1
        self.characters += len(text)
        if depth > MAX_DEPTH:
            raise UnreadableError(place, _TOO_DEEP)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} keys and values, or {MAX_BYTES:,} bytes"
            raise UnreadableError(place, f"With its aliases expanded, a config may have at most {limit}.")
