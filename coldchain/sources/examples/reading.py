"""Where examples come from: .npz and .npy files, folders of images, and functions that yield them."""

import dataclasses
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from coldchain.config.schema import EntryPoint, Images
from coldchain.core.errors import ColdchainError
from coldchain.core.records import TensorSpec
from coldchain.core.redaction import redact
from coldchain.core.values import CODE_REFERENCE
from coldchain.sources import fetching, names, npy, user_code
from coldchain.sources.examples import images
from coldchain.sources.listing import look_up
from coldchain.store.arrays import Array
from coldchain.store.filesystems import is_local, open_url

MOST_YIELDS = 100_000
Rows = Array | npy.ArrayReader


class ExampleError(ColdchainError):
    """The examples do not fit the inputs."""


@dataclasses.dataclass
class Given:
    """One array for each input, holding one example or several."""

    place: str
    arrays: dict[str, Rows]
    labels: Rows | None = None
    is_first: bool = True  # of its file, folder or function


def given(entry: EntryPoint, inputs: dict[str, TensorSpec], state: Collection[str] = ()) -> Iterator[Given]:
    """Each is readable only until the next is asked for. The inputs in `state` may be left out."""
    for source in entry.examples:
        if isinstance(source, str) and CODE_REFERENCE.fullmatch(source):
            yield from _yielded(source, entry, inputs, state)
            continue
        with _local(source if isinstance(source, str) else source.images) as path:
            if isinstance(source, Images) or path.is_dir():
                options = source if isinstance(source, Images) else Images(images=source)
                frames = images.read(path, options, {name: inputs[name] for name in inputs if name not in state})
                yield from (Given(place, dict(arrays), is_first=not at) for at, (place, arrays) in enumerate(frames))
            else:
                yield from _from_file(path, entry, inputs, state)


@contextmanager
def _local(url: str) -> Iterator[Path]:
    filesystem, path = open_url(url)
    if not is_local(filesystem):
        with fetching.explained(url):
            snapshot = fetching.download(look_up(filesystem, path).files())
        with fetching.opened(snapshot) as copy:
            yield copy
    elif Path(path).exists():
        yield Path(path)
    else:
        raise ColdchainError(
            f"The examples {redact(url)} do not exist. Correct the path: it is relative to the config."
        )


def _from_file(file: Path, entry: EntryPoint, inputs: dict[str, TensorSpec], state: Collection[str]) -> Iterator[Given]:
    with ExitStack() as stack:
        stream = stack.enter_context(file.open("rb"))
        magic = stream.read(6)
        stream.seek(0)
        streams: dict[str, IO[bytes]] = {"arr_0": stream}
        try:
            if magic.startswith(b"PK"):
                archive = stack.enter_context(zipfile.ZipFile(stream))
                streams = {name: stack.enter_context(archive.open(at)) for name, at in npy.members(archive).items()}
            elif magic != b"\x93NUMPY":
                raise ColdchainError(f"{file} is neither an .npz nor an .npy file. Save the examples with numpy.savez.")
            chosen = _by_name(str(file), streams, entry, inputs, state)
            readers = {name: npy.ArrayReader(member) for name, member in chosen.items()}
        except npy.READ_ERRORS as error:
            raise damaged(str(file), error) from error
        for name, reader in readers.items():
            if reader.dtype.hasobject:
                raise ExampleError(
                    f"{file}: {name!r} is an object array, which needs pickle to load. Save it as a plain array of "
                    "numbers or strings, and list one file for each length or size."
                )
        yield Given(
            str(file), {name: readers[name] for name in inputs if name in readers}, readers.get(entry.labels or "")
        )


def damaged(place: str, error: Exception) -> ColdchainError:
    return ColdchainError(f"The examples in {place} are truncated or damaged ({error}). Save them again.")


def _yielded(
    reference: str, entry: EntryPoint, inputs: dict[str, TensorSpec], state: Collection[str]
) -> Iterator[Given]:
    function, short = user_code.load(reference), Path(reference).name
    with user_code.running(f"The examples function {short}"):
        made = function() if callable(function) else function
        items = iter([made] if isinstance(made, Mapping) or hasattr(made, "shape") else made)
    for number in range(1, MOST_YIELDS + 2):
        with user_code.running(f"The examples function {short}"):
            if (item := next(items, items)) is items:
                return
            found = {name: np.asarray(value) for name, value in _flattened(item, entry, inputs, state).items()}
        place = f"example {number} of {short}"
        arrays = _by_name(place, found, entry, inputs, state)
        own = {name: arrays[name] for name in inputs if name in arrays}
        yield Given(place, own, arrays.get(entry.labels or ""), is_first=number == 1)
    raise ColdchainError(f"{short} yields more than {MOST_YIELDS} examples. Make it stop: a few hundred are plenty.")


def _flattened(item: Any, entry: EntryPoint, inputs: dict[str, TensorSpec], state: Collection[str]) -> dict[str, Any]:
    """A yielded mapping goes by name, and a tuple by position, with the labels last."""
    declared = entry.inputs or inputs
    if not isinstance(item, Mapping):
        if not isinstance(item, tuple) or len(item) < len(declared) + bool(entry.labels):
            paths = names.input_paths(declared)
            declared = {path[0]: declared[path[0]] for name, path in paths.items() if name not in state}
        positions = item if isinstance(item, tuple) and len(item) >= len(declared) else (item,)
        item = dict(zip([*declared, entry.labels or ""], positions, strict=False))
    return {"/".join(path): value for path, value in names.walk(_as_mappings(item, declared))}


def _as_mappings(value: Any, declared: Any) -> Any:
    if not isinstance(declared, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        value = dict(zip(getattr(value, "_fields", declared), value, strict=False))
    if not isinstance(value, Mapping):
        return value
    return {key: _as_mappings(member, declared.get(str(key))) for key, member in value.items()}


def _by_name(
    place: str, found: dict[str, Any], entry: EntryPoint, inputs: dict[str, TensorSpec], state: Collection[str]
) -> dict[str, Any]:
    """An array is named like its input, or by the input's path with slashes. A lone input takes a lone unnamed one."""
    paths = {name: "/".join(path) for name, path in names.input_paths(entry.inputs).items()}
    needed = [name for name in inputs if name not in state or name in found or paths.get(name) in found]
    if len(needed) == 1 and found.keys() - {entry.labels} == {"arr_0"}:
        found = found | dict.fromkeys(needed, found["arr_0"])
    wanted = [*needed, *([entry.labels] if entry.labels else [])]
    keys = {name: paths[name] if paths.get(name) in found else name for name in wanted}
    if missing := [name for name, key in keys.items() if key not in found]:
        has = ", ".join(map(repr, found)) or "none"
        raise ExampleError(
            f"{place} has no array named {', '.join(map(repr, missing))}; it has {has}. "
            f"Give one array for each of {', '.join(wanted)}, as in numpy.savez(file, {missing[0]}=...)."
        )
    return {name: found[key] for name, key in keys.items()}
