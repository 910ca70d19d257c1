"""Describe whatever is at a URL, and what would stand in the way of releasing it."""

import posixpath
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Record, Signature, Snapshot, TensorSpec, Traced, Verdict
from coldchain.releases import manifest
from coldchain.releases.history import Pointer
from coldchain.sources import checkpoints, fetching
from coldchain.sources.checkpoints import tensors
from coldchain.sources.listing import Entry, look_up
from coldchain.sources.tensorflow import GraphDefFrontend, KerasFrontend, SavedModelFrontend, binding
from coldchain.sources.tensorflow.frontends import TensorFlowFrontend
from coldchain.store.filesystems import open_url
from coldchain.store.home import scratch
from coldchain.targets.base import Format
from coldchain.targets.registry import FORMATS
from coldchain.targets.saved_model import SavedModel
from coldchain.validation import bigquery_limits
from coldchain.workers.pool import WorkerPool

TENSORFLOW = SavedModel()  # the format that is a source too, and runs any of TensorFlow's ops
BIGQUERY = "bigquery"
HDF5 = b"\x89HDF"


class Inspection(Record):
    kind: str
    size: int
    tensors: dict[str, TensorSpec] = {}  # of a checkpoint, by path
    signatures: dict[str, Signature] = {}
    ops: dict[str, int] = {}
    weight_bytes: dict[str, int] = {}  # by stored type
    obstacles: dict[str, list[str]] = {}  # for each format that it could be released in, and for BigQuery
    release: manifest.Manifest | None = None


def inspect(url: str) -> Inspection:
    """Of a release, only the manifest is fetched. TensorFlow runs in a worker, which keeps it quiet."""
    with fetching.explained(url):
        entry = look_up(*open_url(url))
        if found := _manifest(entry):
            size = sum(target.size for target in found.targets.values())
            return Inspection(kind="release", size=size, signatures=found.signatures, release=found)
        snapshot = _fetch(url, entry)
    with fetching.opened(snapshot) as path, WorkerPool() as pool:
        if TENSORFLOW.files_at(path):
            return pool.call("tensorflow", _saved_model, snapshot, path)
        if _is_keras(path):
            return pool.call("keras", _attempted, KerasFrontend(), snapshot, "Keras model")
        if path.suffix in (".pb", ".pbtxt"):
            return pool.call("tensorflow", _attempted, GraphDefFrontend(), snapshot, "frozen graph")
        for format in FORMATS.values():
            if files := format.files_at(path):
                return _converted(format, files)
        return _checkpoint(path, snapshot.size)


def _fetch(url: str, entry: Entry) -> Snapshot:
    """A model's main file stands for its folder. A web server lists no folder, but that file may list the rest."""
    for format in (each for each in FORMATS.values() if entry.name in each.stands_for_folder):
        if url.startswith("http") and (listed := format.listed_in(entry.read())):
            return fetching.download({f"model/{name}": entry.sibling(name) for name in (entry.name, *listed)})
        url = posixpath.dirname(url) or "."
    return fetching.fetch(url, fetching.fingerprint(url))


def _manifest(entry: Entry) -> manifest.Manifest | None:
    """Of a release's folder or manifest, or of the live release of a model's folder."""

    def file(name: str) -> Entry | None:
        if not entry.is_folder:
            return entry if entry.name == name else None
        with suppress(FileNotFoundError):
            return look_up(entry.filesystem, posixpath.join(entry.path, name))
        return None

    if pointer := file("latest.json"):
        live = Pointer.model_validate_json(pointer.read()).release
        return manifest.parse(pointer.sibling(f"{live}/manifest.json").read())
    found = file("manifest.json")
    return manifest.parse(found.read()) if found else None


def _is_keras(path: Path) -> bool:
    if path.is_dir():
        return (path / "config.json").exists() and any(path.glob("model.weights.*"))
    with path.open("rb") as stream:
        head = stream.read(64)
    return head.startswith(HDF5) or (
        head.startswith(b"PK") and head[30:].startswith((b"metadata.json", b"config.json"))
    )


def _checkpoint(path: Path, size: int) -> Inspection:
    found = {tensor.name: tensor for tensor in tensors.tensors_of(checkpoints.read_tree(path))}
    weight_bytes: Counter[str] = Counter()
    for tensor in found.values():
        weight_bytes[tensor.dtype] += tensor.nbytes
    traced = Traced(digest="", signatures={}, examples=[], weight_bytes=weight_bytes.total())
    obstacles = {name: _refusal(partial(_check, name, traced)) for name in FORMATS}
    return Inspection(
        kind="checkpoint",
        size=size,
        tensors={name: TensorSpec(dtype=tensor.dtype, shape=tensor.shape) for name, tensor in found.items()},
        weight_bytes=weight_bytes,
        obstacles=obstacles | {BIGQUERY: _failures([bigquery_limits.size(traced.weight_bytes)])},
    )


def _converted(format: Format[Any], files: dict[str, Path]) -> Inspection:
    with scratch() as folder:
        for name, file in files.items():
            (folder / name).symlink_to(file.absolute())
        found = format.describe(folder)
        obstacles = {format.name: _failures(format.examine(folder, format.options(format=format.name)))}
        if format.warehouse:
            obstacles[BIGQUERY] = _failures(bigquery_limits.check(format.name, folder, found.signatures, 0))
        size = sum(each.stat().st_size for each in folder.iterdir() if each.is_file())
    return Inspection(kind=f"{format.title} model", size=size, obstacles=obstacles, **vars(found))


def _saved_model(snapshot: Snapshot, folder: Path) -> Inspection:
    found = TENSORFLOW.describe(folder)
    main = sorted(found.signatures, key=lambda name: name != "serving_default")[:1]
    obstacles = _attempted(SavedModelFrontend(), snapshot, "SavedModel", main).obstacles
    return Inspection(kind="SavedModel", size=snapshot.size, obstacles=obstacles, **vars(found))


def _attempted(
    frontend: TensorFlowFrontend, snapshot: Snapshot, kind: str, main: list[str] | None = None
) -> Inspection:
    """A source that cannot be converted stands in the way of every target."""
    try:
        return _source(frontend, snapshot, binding.Request(signatures=main), kind)
    except ColdchainError as error:
        return Inspection(kind=kind, size=snapshot.size, obstacles={to: [str(error)] for to in (*FORMATS, BIGQUERY)})


def _source(frontend: TensorFlowFrontend, snapshot: Snapshot, request: binding.Request, kind: str) -> Inspection:
    """Takes a TensorFlow source as far as each format's own verdict on its ops."""
    from coldchain.pipeline import stages

    conversion = frontend.conversion(request, snapshot)
    signatures = {name: bound.signature for name, bound in conversion.bindings.items()}
    traced = Traced(digest="", signatures=signatures, examples=[], weight_bytes=sum(conversion.weight_bytes.values()))
    optimized = stages.optimized(conversion.model)

    def legalize(name: str) -> None:
        if conversion.unread and name != TENSORFLOW.name:
            raise ColdchainError(conversion.unread)
        _check(name, traced)
        stages.legalize(optimized, FORMATS[name].options(format=name))

    warehouse = [
        bigquery_limits.size(traced.weight_bytes),
        bigquery_limits.operations(TENSORFLOW.name, conversion.ops),
        bigquery_limits.columns(signatures),
    ]
    return Inspection(
        kind=kind,
        size=snapshot.size,
        signatures=signatures,
        ops=conversion.ops,
        weight_bytes=conversion.weight_bytes,
        obstacles={name: _refusal(partial(legalize, name)) for name in FORMATS} | {BIGQUERY: _failures(warehouse)},
    )


def _check(format_name: str, traced: Traced) -> None:
    FORMATS[format_name].check(FORMATS[format_name].options(format=format_name), traced)


def _refusal(attempt: Callable[[], None]) -> list[str]:
    try:
        attempt()
    except ColdchainError as error:
        return [str(error)]
    return []


def _failures(verdicts: list[Verdict]) -> list[str]:
    return [verdict.detail for verdict in verdicts if not verdict.passed]
