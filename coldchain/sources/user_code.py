"""Run the user's Python: as it is on disk now, apart from the previous model's, and with their frames in errors."""

import difflib
import importlib
import importlib.util
import linecache
import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.core.redaction import redact

MOST_FRAMES = 8
LONGEST_MESSAGE = 1500
_OURS = Path(__file__).parents[1]


class ModelCodeError(ColdchainError):
    """The user's code raised the exception that is this one's `__cause__`."""


class _FreshLoader(SourceFileLoader):
    """Bytecode is checked by size and whole seconds only, so it can miss an edit. Never read or write it."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Imports:
    """An import hook that notes what the user's code adds to this process, so that it can be taken out again."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.files: dict[Path, ModuleType] = {}
        self.folders: list[str] = []
        self.packages: list[str] = []  # installed ones that a config names: their frames are the user's too
        self.environment: dict[str, str | None] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader) and not is_library(spec.origin):
            spec.loader = _FreshLoader(name, spec.origin)
            self.modules.add(name)
        elif spec and spec.origin is None and not any(map(is_library, spec.submodule_search_locations or [])):
            self.modules.add(name)  # a folder without an __init__.py
        return spec


_imports = _Imports()


def unload() -> None:
    """Forget all user code, and undo what it did to the import path and the environment."""
    global _imports
    for name in _imports.modules:
        sys.modules.pop(name, None)
    sys.path[:] = [folder for folder in sys.path if folder not in _imports.folders]
    for name, value in _imports.environment.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    _imports = _Imports()
    importlib.invalidate_caches()
    linecache.clearcache()


@contextmanager
def running(doing: str, reference: str | None = None) -> Iterator[None]:
    """Around every call into the user's code. `doing` starts the message if it fails.

    A call with the wrong arguments, or of a module made of library layers, passes no line of the user's. The message
    then has the line that defines `reference`.
    """
    imports, path, environment = _imports, list(sys.path), dict(os.environ)
    sys.meta_path.insert(0, imports)
    try:
        yield
    except (ColdchainError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        where = _definition(reference) if reference and not frames(error) else ""
        raise ModelCodeError(f"{doing} failed: {describe(error)}{where}") from error
    finally:
        sys.meta_path.remove(imports)
        imports.folders += [folder for folder in sys.path if folder not in path]
        for name, _ in environment.items() ^ os.environ.items():
            imports.environment.setdefault(name, environment.get(name))


def load(reference: str) -> Any:
    """What `FILE.py:NAME` or `package.module:NAME` stands for."""
    place, _, name = reference.rpartition(":")
    with running(f"Importing {Path(place).name}"):
        found: Any = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
        for part in name.split("."):
            if not hasattr(found, part):
                choices = [choice for choice in dir(found) if not choice.startswith("_")]
                nearest = difflib.get_close_matches(part, choices, 1)
                fix = f"Did you mean {nearest[0]!r}?" if nearest else f"It defines: {', '.join(choices[:30])}."
                raise ConfigError(f"{place} has no {name!r}. {fix}")
            found = getattr(found, part)
    return found


def describe(error: BaseException) -> str:
    """The exception, and the lines of the user's code that led to it."""
    places = [(f"{frame.filename}:{frame.lineno} in {frame.name}", frame.line) for frame in frames(error)]
    text = str(error)
    if isinstance(error, SyntaxError):
        text, places = error.msg, [*places, (f"{error.filename}:{error.lineno}", error.text)]
    # JAX's messages mention whoever called it.
    text = "\n".join(line for line in text.splitlines() if line.strip() and str(_OURS) + os.sep not in line)
    lines = [f"  {place}\n    {(code or '').strip()}".rstrip() for place, code in places[-MOST_FRAMES:]]
    return redact("\n".join([f"{type(error).__name__}: {text[:LONGEST_MESSAGE]}", *lines]))


def frames(error: BaseException) -> list[traceback.FrameSummary]:
    packages = tuple(_imports.packages)
    found = traceback.extract_tb(error.__traceback__)
    return [frame for frame in found if not is_library(frame.filename) or frame.filename.startswith(packages)]


def is_library(file: str) -> bool:
    return file.startswith((*_library_folders(), "<"))


@cache
def _library_folders() -> tuple[str, ...]:
    installed = [folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")]
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), *installed]
    ours = [_OURS, _OURS.with_name("flows"), _OURS.with_name("tasks")]  # the last two lie beside it in a checkout
    return tuple(f"{folder}{os.sep}" for folder in (*folders, *ours))


def _definition(reference: str) -> str:
    file, _, name = reference.rpartition(":")
    defines = re.compile(rf"(def |class )?{re.escape(name.partition('.')[0])}\s*[(:=]")
    found = [(number, line) for number, line in enumerate(linecache.getlines(file), 1) if defines.match(line)]
    return "".join(
        redact(f"\n  {file}:{number}, where it is defined\n    {line.strip()}") for number, line in found[-1:]
    )


def _import_file(file: Path) -> ModuleType:
    if file in _imports.files:
        return _imports.files[file]
    if not file.is_file():
        raise ConfigError(f"{file} does not exist. Correct the path: it is relative to the config.")
    sys.path.insert(0, str(file.parent))
    name, root = file.stem, file.parent
    while (root / "__init__.py").is_file() and root != root.parent:  # so that relative imports work
        name, root = f"{root.name}.{name}", root.parent
    sys.path.append(str(root))
    if getattr(sys.modules.get(name), "__file__", None) == str(file) and name in _imports.modules:
        return sys.modules[name]
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    loader = _FreshLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _imports.modules.add(name)
    loader.exec_module(module)
    _imports.files[file] = module
    return module


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"There is no module {name!r}. Install its package, or write `FILE.py:NAME`.") from None
    top = sys.modules[name.partition(".")[0]]
    _imports.packages += [f"{folder}{os.sep}" for folder in getattr(top, "__path__", [])] or [str(top.__file__)]
    return module
