"""Orbax checkpoints, read with TensorStore: importing Orbax takes seconds, and it restores whole trees at once.

Each array is a Zarr store, however many devices wrote it. `_METADATA` describes the tree. Older checkpoints keep
the tree and its small values in a msgpack file, `checkpoint`.
"""

import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from coldchain.sources.checkpoints import flax_msgpack
from coldchain.sources.checkpoints.tensors import Tensor, Tree, damaged, leaves, map_leaves, nest
from coldchain.store.arrays import Array

SEQUENCE_KEY = 1
PLACEHOLDER = "PLACEHOLDER://"
GENERATORS = re.compile("threefry2x32|unsafe_rbg|rbg")  # keys of any other kind stay plain bits
EMPTY = {"Dict": dict, "List": list, "Tuple": tuple}


class _Index(int):
    """A position in a list, as opposed to a key of a dict."""


def holds_tree(folder: Path) -> bool:
    return (folder / "_METADATA").is_file() or (folder / "checkpoint").is_file()


def deleted_item(folder: Path) -> str | None:
    """Orbax notes which item it is deleting before it starts, so some or all of that item may still be there."""
    record = folder / "_CHECKPOINT_DELETION"
    try:
        return str(json.loads(record.read_bytes())["checkpointable_name"]) if record.is_file() else None
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"{record.name} cannot be read") from error


def read(folder: Path) -> Tree:
    try:
        return _Checkpoint(folder).tree()
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise damaged(folder, _brief(error)) from error


class _Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metadata = self.json("_METADATA")
        self.strings = self.json("_strings.json")
        self.inline = flax_msgpack.read(folder / "checkpoint") if (folder / "checkpoint").is_file() else {}
        self.inline_leaves = dict(leaves(self.inline))
        arrays = [item["array_metadata"] for item in self.json("array_metadatas/process_0").get("array_metadatas", [])]
        self.extras = {array["param_name"]: array.get("ext_metadata") or {} for array in arrays}
        self.context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 16 << 20}})

    def json(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes()) if (self.folder / name).is_file() else {}

    def tree(self) -> Tree:
        if not self.metadata:
            return map_leaves(self.in_place_of, self.inline)
        return _with_lists(nest(self.item(entry) for entry in self.metadata["tree_metadata"].values()))

    def in_place_of(self, leaf: Any) -> Any:
        if isinstance(leaf, str) and leaf.startswith(PLACEHOLDER):
            return self.tensor(leaf.removeprefix(PLACEHOLDER), leaf.removeprefix(PLACEHOLDER))
        return leaf

    def item(self, entry: dict[str, Any]) -> tuple[list[Any], Any]:
        keys = [_Index(key["key"]) if key["key_type"] == SEQUENCE_KEY else key["key"] for key in entry["key_metadata"]]
        path, kind = tuple(map(str, keys)), entry["value_metadata"]["value_type"]
        if entry["value_metadata"].get("skip_deserialize"):
            return keys, EMPTY[kind]() if kind in EMPTY else self.inline_leaves.get(path)
        if kind == "string":
            return keys, reduce(getitem, _pointer(".".join(path)), self.strings)
        tensor = self.tensor(".".join(path), "/".join(path))
        return keys, tensor.read().item() if kind == "scalar" else tensor

    def tensor(self, stored_as: str, name: str) -> Tensor:
        files = {"driver": "file", "path": f"{self.folder}/"}
        database = {"driver": "ocdbt", "base": files, "cache_pool": "cache_pool#index"}
        is_zarr3 = self.metadata.get("use_zarr3", False)
        spec = {
            "driver": "zarr3" if is_zarr3 else "zarr",
            "kvstore": database if (self.folder / "manifest.ocdbt").is_file() else files,
            "path": stored_as,
            # A lost chunk must not read as zeros. Only early Zarr 3 checkpoints left out chunks on purpose.
            "fill_missing_data_reads": is_zarr3 and not self.metadata.get("store_array_data_equal_to_fill_value"),
        }
        store = tensorstore.open(spec, open=True, read=True, context=self.context).result()

        def read() -> Array:
            try:
                return np.asarray(store.read().result())
            except ValueError as error:
                raise damaged(self.folder, f"{name} cannot be read ({_brief(error)})") from error

        generator = GENERATORS.search(self.extras.get(stored_as, {}).get("random_key_impl", ""))
        return Tensor(name, store.dtype.name, tuple(store.shape), read, generator[0] if generator else None)


def _pointer(name: str) -> list[str]:
    """Orbax takes a string's name for a JSON pointer, so a slash in it nests."""
    return [part.replace("~1", "/").replace("~0", "~") for part in name.split("/")]


def _with_lists(node: Any) -> Tree:
    if not isinstance(node, dict) or not node:
        return node
    if all(isinstance(key, _Index) for key in node):
        return [_with_lists(node.get(index)) for index in range(max(node) + 1)]
    return {key: _with_lists(child) for key, child in node.items()}


def _brief(error: Exception) -> str:
    """TensorStore appends its whole spec and its own source locations, in brackets."""
    return str(error).partition(" [")[0]
