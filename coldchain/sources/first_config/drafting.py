"""Write the config. What cannot be told from the files is left as a comment, and reported."""

import json
import os
import re
import zipfile
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2

from coldchain.core.errors import ConfigError
from coldchain.core.units import size_text
from coldchain.sources import checkpoints, fetching, npy
from coldchain.sources.checkpoints import formats, tensors
from coldchain.sources.first_config import code_search

LABELS = {"y", "label", "labels", "target", "targets"}
NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32"}
INPUT = re.compile(r"(?P<name>[^:=]+)[:=]\[?(?P<shape>[\w\s,-]*)\]?(:(?P<dtype>\w+))?")
Inputs = dict[str, tuple[list[str], str]]


@dataclass(frozen=True)
class Wishes:
    """What the user said. Paths start from the working folder."""

    source: str
    model: str | None
    args: list[str]
    inputs: list[str]
    examples: str | None
    name: str | None
    to: str


def write_config(wishes: Wishes, config: Path) -> list[str]:
    """Returns what the user still has to fill in."""
    if config.exists():
        raise ConfigError(f"{config} already exists. Remove it, or name another file with --output.")
    with fetching.opened(fetching.fetch(wishes.source, fetching.fingerprint(wishes.source))) as path:
        kind = _kind(path)
        summary = _summary(checkpoints.read_tree(path)) if kind == "checkpoint" else None
    folders = list(dict.fromkeys([Path.cwd(), Path(wishes.source).absolute().parent, config.absolute().parent]))
    examples = wishes.examples or _lone_examples(folders, Path(wishes.source))
    models = _models(wishes.model, folders) if summary else []
    model = models[0] if len(models) == 1 else None
    parameters = model.parameters if model else []
    arrays = _arrays_in(Path(examples)) if examples else {}
    inputs = dict(map(_parsed_input, wishes.inputs)) or _inputs_for(arrays, parameters)
    args = dict(map(_parsed_arg, wishes.args))
    reference = wishes.model or (model and f"{model.file}:{model.name}")
    gaps = {}
    if summary and not reference:
        choices = ", ".join(f"{found.file.name}:{found.name}" for found in models)
        gaps["model"] = "source.model, the function or module" + (f" (one of {choices})" if choices else "")
    if needs := [name for name in (model.needs if model else []) if name not in args]:
        gaps["args"] = f"source.args: {', '.join(needs)}"
    if summary and not inputs:
        gaps["inputs"] = "inputs, with their shapes"
    if not examples and any(not dtype.endswith(("float16", "float32", "float64")) for _, dtype in inputs.values()):
        gaps["examples"] = "examples, as integer inputs need real ones"
    templates = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    templates.filters |= {"text": _text, "path": lambda place: _text(_relative(place, config.absolute().parent))}
    text = templates.from_string(files(__package__).joinpath("config.yaml.jinja").read_text("utf-8")).render(
        name=wishes.name or _name(wishes.source),
        wishes=wishes,
        kind=kind,
        summary=summary,
        model=reference,
        args=args,
        needs=needs,
        call_args={key: value for key, value in code_search.EVALUATION_MODE.items() if key in parameters},
        inputs=inputs,
        examples=examples,
        labels=next((name for name in arrays if name in LABELS and name not in inputs), None),
    )
    config.parent.mkdir(parents=True, exist_ok=True)
    with config.open("x", encoding="utf-8") as file:
        file.write(text)
    return list(gaps.values())


def _kind(path: Path) -> str:
    if path.is_dir():
        is_keras = (path / "config.json").exists() and any(path.glob("model.weights.*"))
        return "saved_model" if any(path.glob("saved_model.pb*")) else "keras" if is_keras else "checkpoint"
    if path.suffix in (".pb", ".pbtxt"):
        return "graph_def"
    with path.open("rb") as stream:
        head = stream.read(formats.HEAD_BYTES)
    if formats.format_of(head) == "jax_export":
        return "jax_export"
    return "keras" if head.startswith((b"\x89HDF", b"PK")) and not formats.format_of(head) else "checkpoint"


def _summary(tree: tensors.Tree) -> str:
    found = tensors.tensors_of(tree)
    tops = list(dict.fromkeys(re.split(r"[./]", tensor.name)[0] for tensor in found))
    under = " ".join(", ".join(tops[:6]).split()) + (", ..." if len(tops) > 6 else "")
    return f"{len(found)} tensors, {size_text(sum(tensor.nbytes for tensor in found))}, under {under}"


def _models(reference: str | None, folders: list[Path]) -> list[code_search.Found]:
    if reference is None:
        return code_search.candidates(file for folder in folders for file in sorted(folder.glob("*.py")))
    file, _, name = reference.rpartition(":")
    if not file or (file.endswith(".py") and not Path(file).is_file()):
        raise ConfigError(f"--model {reference} names no existing file. Write FILE.py:NAME or package.module:NAME.")
    return [found for kind in code_search.definitions(Path(file)) for found in kind if found.name == name]


def _lone_examples(folders: list[Path], source: Path) -> str | None:
    for folder in folders:
        found = [file for file in folder.glob("*.np[yz]") if file.resolve() != source.resolve()]
        found = [file for file in found if file.stem == source.stem] or found
        if len(found) == 1:
            return str(found[0])
    return None


def _arrays_in(file: Path) -> Inputs:
    def described(reader: npy.ArrayReader) -> tuple[list[str], str]:
        shape = ["batch" if axis == 0 else str(size) for axis, size in enumerate(reader.shape)]
        return shape, NARROWED.get(reader.dtype.name, reader.dtype.name)

    if file.suffix not in (".npy", ".npz") or not file.is_file():
        return {}
    try:
        with file.open("rb") as stream:
            if file.suffix == ".npy":
                return {"arr_0": described(npy.ArrayReader(stream))}
            archive = zipfile.ZipFile(stream)
            return {name: described(npy.ArrayReader(archive.open(at))) for name, at in npy.members(archive).items()}
    except npy.READ_ERRORS as error:
        raise ConfigError(f"{file} cannot be read ({error}). Name other examples with --examples.") from error


def _inputs_for(arrays: Inputs, parameters: list[str]) -> Inputs:
    """In the order of the model's parameters, where the arrays are named after them."""
    if list(arrays) == ["arr_0"]:
        return {(parameters or ["x"])[0]: arrays["arr_0"]}
    named = [name for name in parameters if name in arrays]
    is_complete = named and named == parameters[: len(named)]
    return {name: arrays[name] for name in (named if is_complete else arrays) if is_complete or name not in LABELS}


def _parsed_input(text: str) -> tuple[str, tuple[list[str], str]]:
    if not (match := INPUT.fullmatch(text)):
        raise ConfigError(f"--input {text} cannot be read. Write NAME:SHAPE[:DTYPE], such as tokens:batch,128:int32.")
    return match["name"], (re.findall(r"[\w-]+", match["shape"]), match["dtype"] or "float32")


def _parsed_arg(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier() or "\n" in value:
        raise ConfigError(f"--arg {text} cannot be read. Write KEY=VALUE, such as width=64.")
    return key, value


def _name(source: str) -> str:
    """The last part of the path that is more than a step number or a stock word."""
    parts = (source.partition("?")[0] if "://" in source else str(Path(source).absolute())).split("/")
    stock = r"(checkpoints?|ckpts?|(flax_|saved_)?model|params|weights|export|step|default|state)?[_-]?\d*"
    stems = (re.sub(r"[^A-Za-z0-9_]+", "-", part.partition(".")[0]).strip("-_")[:60] for part in reversed(parts))
    return next((stem for stem in stems if not re.fullmatch(stock, stem)), "model")


def _relative(place: str, folder: Path) -> str:
    """A config's paths start from its own folder."""
    if "://" in place or (re.fullmatch(r"[\w.]+:[\w.]+", place) and ".py:" not in place):
        return place
    path = Path(place).expanduser().absolute()
    return os.path.relpath(path, folder) if path.is_relative_to(folder.parent) else str(path)


def _text(value: str) -> str:
    """As a YAML string, quoted only if it has to be."""
    is_plain = re.fullmatch(r"(\.\./)*[A-Za-z_/][\w./-]*(:[\w./-]+)?", value)
    is_keyword = value.lower() in ("true", "false", "null", "yes", "no", "on", "off")
    return value if is_plain and not is_keyword else json.dumps(value.replace("${", "$${"), ensure_ascii=False)
