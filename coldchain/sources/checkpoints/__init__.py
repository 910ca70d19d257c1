"""Orbax, Flax msgpack, safetensors, npz and Equinox checkpoints, recognised by content. Nothing here imports JAX."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from coldchain.core.errors import ColdchainError

if TYPE_CHECKING:
    from coldchain.sources.checkpoints.tensors import Tree

KNOWN = "Orbax, Flax msgpack, safetensors, npz or Equinox"


def read_tree(path: Path) -> Tree:
    """The tree as saved, with a lazy `Tensor` for each array. `path` is what `fetching.opened` gives."""
    from coldchain.sources.checkpoints import equinox_files, flax_msgpack, formats, npz, safetensors_files, tensors

    if path.is_dir():
        return _read_folder(path)
    with path.open("rb") as stream:
        head = stream.read(formats.HEAD_BYTES)
    match formats.format_of(head):
        case "msgpack":
            return flax_msgpack.read(path)
        case "safetensors":
            return safetensors_files.read(path)
        case "index":
            return safetensors_files.read_sharded(path)
        case "npz":
            return npz.read(path)
        case "equinox":
            return equinox_files.read(path)
        case "jax_export":
            raise ColdchainError(f"{path.name} is a program from jax.export, not a checkpoint. Use source.jax_export.")
        case "pickle":
            raise tensors.pickle_refused(f"The checkpoint {path.name}")
    if len(head) < 16:
        raise tensors.damaged(path, f"it has {len(head)} bytes")
    raise ColdchainError(
        f"{path.name} is not a checkpoint in a known format ({KNOWN}): it starts with {head[:40]!r}. "
        "Point source.checkpoint at the weights themselves."
    )


def _read_folder(folder: Path) -> Tree:
    from coldchain.sources.checkpoints import formats, layout, orbax_folders

    if indexes := list(folder.glob(f"*{formats.INDEX_SUFFIX}")):
        return read_tree(indexes[0])
    if orbax_folders.deleted_item(folder.parent) == folder.name:
        raise ColdchainError(f"Orbax has marked the item {folder.name} as deleted. Take another item or step.")
    if orbax_folders.holds_tree(folder):
        return orbax_folders.read(folder)
    items = {item.name: item for item in sorted(folder.iterdir()) if layout.TEMPORARY not in item.name}
    items.pop(orbax_folders.deleted_item(folder) or "", None)
    trees = {name: orbax_folders.read(item) for name, item in items.items() if orbax_folders.holds_tree(item)}
    if not trees:
        is_saved_model = "saved_model.pb" in items
        fix = "Use source.saved_model for it" if is_saved_model else "Point source.checkpoint at the checkpoint itself"
        raise ColdchainError(
            f"The folder {folder.name} holds no checkpoint ({KNOWN}), "
            f"but {', '.join(list(items)[:8]) or 'nothing'}. {fix}."
        )
    # Orbax gives a lone tree one of these names itself. Names that the user gave are part of the tree.
    name, first = next(iter(trees.items()))
    unnamed = name == "default" or "orbax.checkpoint" in items or (folder / name / layout.STEP_METADATA).exists()
    return first if len(trees) == 1 and unnamed else trees
