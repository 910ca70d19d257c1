"""What a TF.js model's files say about it. Any graph model can be read, not only ours."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from coldchain.core.errors import ColdchainError, GateError
from coldchain.core.records import Signature, TensorSpec, Verdict
from coldchain.graph.ir import DEFAULT_ENTRY
from coldchain.targets.base import Description

MAIN_FILE = "model.json"
ENTRY_POINTS = "entryPoints"  # in `userDefinedMetadata`: each entry point's file
BYTES = {"float32": 4, "int32": 4, "bool": 1, "complex64": 8, "uint8": 1, "uint16": 2, "float16": 2}
LARGEST_SANE = 1e6
"""No weight that is worth rounding reaches this: a range so wide comes from a mask or a padding value."""

# By minor version of 4: the ops that its wasm backend was the first to have. 4.2 brought `predictAsync`.
OLDEST = 2
ADDED = {
    3: "Acos Acosh ArgMin Asin Asinh Atan Atan2 Atanh AvgPool3D BroadcastArgs Conv3D Dilation2D Expm1 IsFinite IsInf "
    "LRN LowerBound Selu Sign Softplus SparseToDense TensorScatterUpdate Unique UpperBound",
    6: "Erf FloorMod Sinh",
}


def read(file: Path) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    try:
        return json.loads(file.read_bytes(), parse_constant=refuse)
    except (OSError, ValueError) as error:
        raise GateError(f"{file.name} cannot be read: {error}.") from error


def entry_files(folder: Path) -> dict[str, Path]:
    """Each entry point's JSON file, the first being model.json."""
    listed = (read(folder / MAIN_FILE).get("userDefinedMetadata") or {}).get(ENTRY_POINTS)
    return {entry: folder / Path(name).name for entry, name in (listed or {"serving_default": MAIN_FILE}).items()}


def examine(folder: Path) -> list[Verdict]:
    try:
        documents = [read(file) for file in entry_files(folder).values()]
    except GateError as error:
        return [Verdict(gate="files", passed=False, detail=f"{error} Run again with `--rerun-from quantize`.")]
    groups = _groups(documents)
    damage = [problem for group in groups for problem in _damage(folder, group)]
    rounded = [weight for group in groups for weight in group["weights"] if "scale" in weight.get("quantization", {})]
    insane = [problem for weight in rounded for problem in _insanity(weight)]
    return [
        _verdict("files", damage, "Run again with `--rerun-from quantize`.", "Every shard is there, and whole."),
        _verdict(
            "scales",
            insane,
            "Keep that tensor in float32.",
            "Every scale is sane." if rounded else "No weight has a scale.",
        ),
    ]


def describe(folder: Path) -> Description:
    documents = {entry: read(file) for entry, file in entry_files(folder).items()}
    if "node" not in (next(iter(documents.values())).get("modelTopology") or {}):
        raise ColdchainError(f"{MAIN_FILE} is not a TF.js graph model. For a layers model, inspect its Keras source.")
    weight_bytes: Counter[str] = Counter()
    for group in _groups(list(documents.values())):
        for weight in group["weights"]:
            weight_bytes[_stored_type(weight)] += _least_bytes(weight)
    return Description(
        {entry: _signature(document) for entry, document in documents.items()},
        dict(Counter(op for document in documents.values() for op in _ops(document) if op != "Const")),
        dict(weight_bytes),
    )


def oldest_runtime(folder: Path) -> str:
    used = {op for file in entry_files(folder).values() for op in _ops(read(file))}
    minor = max((minor for minor, added in ADDED.items() if used.intersection(added.split())), default=OLDEST)
    return f"TensorFlow.js 4.{minor}"


def _groups(documents: list[Any]) -> list[Any]:
    return list({tuple(group["paths"]): group for each in documents for group in each["weightsManifest"]}.values())


def _verdict(gate: str, problems: list[str], fix: str, otherwise: str) -> Verdict:
    return Verdict(
        gate=gate, passed=not problems, detail=f"{'; '.join(problems[:3])}. {fix}" if problems else otherwise
    )


def _damage(folder: Path, group: Any) -> Iterator[str]:
    if missing := [name for name in group["paths"] if not (folder / name).is_file()]:
        yield f"shard {missing[0]} is missing"
        return
    sizes = {name: (folder / name).stat().st_size for name in group["paths"]}
    found, needed = sum(sizes.values()), sum(map(_least_bytes, group["weights"]))
    if found < needed or (found > needed and all(weight["dtype"] != "string" for weight in group["weights"])):
        # Only the last shard may be shorter than the others.
        odd = next((name for name, size in sizes.items() if size < max(sizes.values())), [MAIN_FILE, *sizes][-1])
        state = "truncated" if found < needed else "too long"
        yield f"shard {odd} is {state}: its group has {found:,} bytes where the weights take {needed:,}"


def _insanity(weight: Any) -> Iterator[str]:
    scale, least = weight["quantization"]["scale"], weight["quantization"].get("min", math.nan)
    most = least + scale * (256 ** BYTES[_stored_type(weight)] - 1)
    if not (scale > 0 and least > -LARGEST_SANE and most < LARGEST_SANE):
        yield f"{weight['name']} has scale {scale:.3g} from {least:.3g}, as if a mask or padding value were data"


def _stored_type(weight: Any) -> str:
    return str(weight.get("quantization", weight)["dtype"])


def _least_bytes(weight: Any) -> int:
    """A string takes four bytes and then its text."""
    return int(math.prod(weight["shape"])) * BYTES.get(_stored_type(weight), 4)


def _ops(document: Any) -> list[str]:
    graph = document["modelTopology"]
    functions = (graph.get("library") or {}).get("function", [])
    inner = [node for function in functions for node in function.get("nodeDef", [])]
    return [node["op"] for node in (*graph["node"], *inner, *document.get("modelInitializer", {}).get("node", []))]


def _signature(document: Any) -> Signature:
    found = document.get("signature") or (document.get("userDefinedMetadata") or {}).get("signature") or {}
    return Signature(
        inputs={name: _spec(tensor) for name, tensor in found.get("inputs", {}).items()},
        outputs={name: _spec(tensor) for name, tensor in found.get("outputs", {}).items()},
    )


def _spec(tensor: Any) -> TensorSpec:
    dtype = tensor.get("dtype", "unknown").removeprefix("DT_").lower()
    shape = tensor.get("tensorShape", {"unknownRank": True})
    sizes = [int(axis.get("size", 0)) for axis in shape.get("dim", [])]
    return TensorSpec(
        dtype="float32" if dtype == "float" else dtype,
        shape=None if shape.get("unknownRank") else tuple("?" if size < 0 else size for size in sizes),
    )


def file_names(entries: Iterable[str]) -> dict[str, str]:
    first, *others = sorted(entries, key=lambda entry: entry != DEFAULT_ENTRY)
    files = {first: MAIN_FILE}
    for entry in others:
        stem = re.sub(r"[^\w-]", "_", entry, flags=re.ASCII)
        while f"{stem}.json".lower() in map(str.lower, files.values()):
            stem += "_"
        files[entry] = f"{stem}.json"
    return files
