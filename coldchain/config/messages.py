"""Problems in words: where, the offending word, and the nearest valid choice."""

import re
from collections.abc import Sequence

from pydantic_core import ErrorDetails

from coldchain.config.document import Keys, Node, Problem
from coldchain.config.schema import sections
from coldchain.core.errors import ConfigError
from coldchain.core.options import UnknownKey
from coldchain.core.redaction import redact
from coldchain.core.values import did_you_mean, nearest
from coldchain.targets.options import Target

MAX_SHOWN = 50
LONGEST_WORD = 80

_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "string": "text",
    "list": "a list",
    "dict": "a mapping of `key: value`",
    "model": "a mapping of `key: value`",
}
_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}
_EXAMPLES = {
    "name": "name: digits",
    "source": "source: {checkpoint: runs/7, model: models.py:small_cnn}",
    "inputs": "inputs: {x: {shape: [batch, 28, 28, 1], dtype: float32}}",
    "inputs.*": "x: {shape: [batch, 28, 28, 1], dtype: float32}",
    "targets": "targets: {web: {format: tfjs}}",
    "targets.*": "web: {format: tfjs, quantize: uint8}",
    "publish": "publish: {to: gs://bucket/models}",
    "to": "to: gs://bucket/models",
    "schedule": 'schedule: {cron: "0 3 * * *"}',
    "cron": 'cron: "0 3 * * *"',
    "stages.*": "fetch: {retries: 5, timeout: 10min}",
}


def explain(error: ErrorDetails, document: Node) -> Problem:
    keys: Keys = tuple(key for key in error["loc"] if key != "[key]")
    node = document.at(keys)
    if node.value is None and keys and document.at(keys[:-1]).given and keys[-1] == 0:
        return explain({**error, "loc": keys[:-1]}, document)  # one item was written in place of a list
    kind, context = error["type"], error.get("ctx", {})
    if kind == "missing":
        # A misspelt name in `--set` or over `extends` makes a new mapping, which then lacks its keys.
        others = [name for name, other in document.at(keys[:-2]).mapping.items() if other[keys[-1]].given]
        advice = did_you_mean(nearest(str(keys[-2]), others)) if len(keys) > 2 else ""
        text = f"The key '{keys[-1]}' is missing.{advice or _describe(keys)}"
        return Problem(node.place, keys[:-1], text, lacks=keys)
    if isinstance(error["input"], UnknownKey):
        return _unknown_key(keys, node, error["input"].valid)

    word = _quoted(str(keys[-1])) if "[key]" in error["loc"] else _word(node)
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        match = nearest(str(error["input"]), choices, cutoff=0.5)
        text = f"{word} is not valid here.{did_you_mean(match)} The choices are {', '.join(choices)}."
    elif kind == "value_error":
        reason = str(context["error"])
        text = f"{word} {reason}" if node.mapping == {} or "[key]" in error["loc"] else reason
    elif bound := next((name for name in _BOUNDS if name in context), None):
        text = f"{word} is out of range. It must be {_BOUNDS[bound]} {context[bound]}"
    elif kind == "too_short":
        text = "This is empty. It needs at least one entry"
    elif expected := _EXPECTED.get(kind.partition("_")[0]):
        text = f"{word} is not {expected}.{_describe(keys) if expected.startswith('a mapping') else ''}"
    else:
        text = f"{word} is not valid: {error['msg']}"
    return Problem(node.place, keys, text if text.endswith((".", "?")) else f"{text}.")


def failure(problems: Sequence[Problem]) -> ConfigError:
    """One line for each problem, in file order. A key that is only misspelt is not also called missing."""
    misspelt = {problem.meant for problem in problems if problem.meant}
    ordered = sorted(problems, key=lambda problem: (problem.place.label, problem.place.line or 0))
    lines = list(dict.fromkeys(_line(problem) for problem in ordered if problem.lacks not in misspelt))
    more = ["... and more."] if len(lines) > MAX_SHOWN else []
    return ConfigError(redact("\n".join(lines[:MAX_SHOWN] + more)))


def _line(problem: Problem) -> str:
    option = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem.keys).removeprefix(".")
    if problem.place.label.startswith(f"--set {option}"):
        option = ""
    line = ": ".join(part for part in (str(problem.place), option, problem.text) if part)
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def _unknown_key(keys: Keys, node: Node, valid: Sequence[str]) -> Problem:
    key = str(keys[-1])
    homes = [title for title, options in sections().items() if key in options.model_fields]
    homes = ["each target"] if key in Target.model_fields else homes
    match = nearest(key, valid, cutoff=0.8 if homes else 0.6) or next((v for v in valid if v.startswith(key)), None)
    if re.search(r"\w:\S", key):
        advice, match = " Put a space after the colon.", key.partition(":")[0]
    elif match:
        advice = did_you_mean(match)
    elif homes:
        advice = f" It is an option of {' and of '.join(homes)}."
    else:
        advice = f" The keys here are {', '.join(valid)}."
    meant = (*keys[:-1], match) if match else None
    return Problem(node.place, keys[:-1], f"Unknown key {_quoted(key)}.{advice}", meant=meant)


def _describe(keys: Keys) -> str:
    example = _EXAMPLES.get(str(keys[-1])) or _EXAMPLES.get(f"{keys[0]}.*") if keys else None
    return f" For example: `{example}`." if example else ""


def _word(node: Node) -> str:
    if isinstance(node.value, dict | list):
        return "A mapping" if isinstance(node.value, dict) else "A list"
    if node.value is None:
        return "An empty value"
    word = _quoted(str(node.value) if node.written is None else node.written)
    return f"The value of {word}" if "${" in word else word


def _quoted(word: str) -> str:
    word = redact(word)  # before it is cut, which could leave half a secret
    return f"'{word[:LONGEST_WORD]}...'" if len(word) > LONGEST_WORD else f"'{word}'"
