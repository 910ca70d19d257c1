"""From files, or a Python mapping, to a `Config`. Whatever is wrong comes in one `ConfigError`."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coldchain.config import filling, layering, messages, rules
from coldchain.config.document import Node, Place, Problem, from_python
from coldchain.config.parsing import UnreadableError
from coldchain.config.schema import Config
from coldchain.core.redaction import redact


def load(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, with each `KEY.PATH=VALUE` of `overrides` set over it."""
    problems: list[Problem] = []
    try:
        document = layering.assemble(Path(filling.with_home(str(path))), overrides, problems)
    except UnreadableError as error:
        raise messages.failure([*problems, error.problem]) from None
    return _validated(document, problems)


def from_mapping(mapping: Mapping[str, Any], base: Path) -> Config:
    """The same keys as in a file, but for `extends` and `${ENV}`. Relative paths start from `base`."""
    return _validated(from_python(mapping, Place(base.resolve())), [])


def name_of(path: str | Path, overrides: Sequence[str] = ()) -> str:
    """What to call a config that does not load: its `name` if that can be read, or else its file's."""
    try:
        document = filling.fill(layering.assemble(Path(filling.with_home(str(path))), overrides, []), [])
    except UnreadableError:
        return Path(path).stem
    return redact(document["name"].text) or Path(path).stem


def find(patterns: Iterable[str | Path]) -> list[Path]:
    """The configs that files, folders and globs stand for, each once.

    A name that starts with `_` marks shared defaults. A pattern without a config is returned as it is, so that
    loading it fails and the others go on.
    """
    found: dict[Path, Path] = {}
    for pattern in patterns:
        path = Path(filling.with_home(str(pattern)))
        for file in _configs_in(path) or [path]:
            found.setdefault(file.absolute().parent.resolve() / file.name, file)
    # The shell expands `configs/*.yaml` before we see it.
    configs = [file for file in found.values() if not (file.name.startswith("_") and file.is_file())]
    return configs or list(found.values())


def _configs_in(pattern: Path) -> list[Path]:
    matches = [pattern] if pattern.exists() else map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    files = (file for match in matches for file in (match.iterdir() if match.is_dir() else [match]))
    return sorted(
        file
        for file in files
        if file.suffix.lower() in layering.SUFFIXES and not file.name.startswith(("_", ".")) and file.is_file()
    )


def _validated(document: Node, problems: list[Problem]) -> Config:
    document = filling.fill(document, problems)
    reported = {problem.keys for problem in problems if "${" in document.at(problem.keys).text}
    found = list(rules.check(document))
    try:
        config = Config.model_validate(document.plain())
    except ValidationError as invalid:
        found += [messages.explain(error, document) for error in invalid.errors()[: 2 * messages.MAX_SHOWN]]
    problems += [problem for problem in found if problem.keys not in reported]
    if problems:
        raise messages.failure(problems)
    return config
