"""A SavedModel of TensorFlow 1 or 2, read from its graph and signatures as a server reads it.

Its object graph is never built: that is what takes a large model's time and memory.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Shape, Value
from coldchain.sources.tensorflow import exported, refusals
from coldchain.sources.tensorflow.inlining import SAVED, Inliner, shared_name
from coldchain.sources.tensorflow.opened import Inlined, OpenedSource, Startup
from coldchain.store.arrays import Array, Arrays
from coldchain.targets.saved_model import reading
from coldchain.tensorflow.calling import call_by_name, own_words, plain_session, run_session, without_grappler

INIT_SIGNATURE = "__saved_model_init_op"
FILLS = ("InitializeTableV2", "InitializeTableFromTextFileV2", "LookupTableImportV2", "InitializeTableFromDataset")


class OpenedSavedModel(OpenedSource):
    def __init__(self, path: Path) -> None:
        self._folder = path
        self._meta_graph = reading.serving_graph(path)
        self._signature_defs = reading.signature_defs(self._meta_graph)
        self.signatures = list(self._signature_defs)

    def inputs(self, signature: str) -> dict[str, tuple[str, Shape | None]]:
        found = self._signature_defs[signature]
        if composite := [name for name, info in (*found.inputs.items(), *found.outputs.items()) if not info.name]:
            raise UnsupportedError(
                f"In the signature {signature}, {', '.join(sorted(composite))} is sparse or ragged. "
                "Export a signature that takes and gives dense tensors."
            )
        return {name: reading.type_of(info) for name, info in sorted(found.inputs.items())}

    def inline(self, signature: str, feeds: dict[str, Value]) -> Inlined:
        found = self._signature_defs[signature]
        fed = {found.inputs[name].name: value for name, value in feeds.items()}
        outputs = {name: found.outputs[name].name for name in sorted(found.outputs, key=_numbers_in_order)}
        return Inliner(self._meta_graph.graph_def).run(fed, outputs)

    def variable(self, name: str) -> tuple[str, Array]:
        source = self._assigned.get(self._stand_ins.get(name, name))
        if source is not None and constants.is_constant(source):
            return name, constants.evaluate(source)
        if source is None or source.op != "RestoreV2":
            raise UnsupportedError(
                f"The variable {name} is not in the SavedModel's checkpoint. Make it an attribute of the saved object, "
                "or a global variable, and export the model again."
            )
        key, part = (constants.evaluate(operand)[source.index] for operand in source.node.inputs[1:])
        prefix = str(self._folder / "variables" / "variables")
        try:
            [tensor] = tf.raw_ops.RestoreV2(
                prefix=prefix, tensor_names=[key], shape_and_slices=[part], dtypes=[source.dtype]
            )
        except tf.errors.OpError as error:
            raise ColdchainError(
                f"The SavedModel's variables are missing, truncated or damaged at {name}. Save or copy it again."
            ) from error
        path = key.decode().removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")
        label = path if re.fullmatch(r"Variable(_\d+)?", name) else name
        return label, np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)

    def startup(self, needed: list[Node]) -> Startup:
        reached, assets = self._initializing
        refusals.check_loading([*self._restoring, *reached])
        fills = [node for node in reached if node.op in FILLS]
        paths = {name: value for name, value in self._assigned.items() if value in assets}
        for fill in fills:  # TensorFlow 2 keeps an asset's path in a variable
            fill.inputs = [paths.get(value.node.name, value) if value.op == SAVED else value for value in fill.inputs]
        return Startup(fills, assets)

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        if self._stand_ins:  # only TensorFlow 2's loader gives these variables their values
            with without_grappler():
                return call_by_name(self._loaded.signatures[signature], inputs)
        return self._run(self._session, signature, inputs)

    def call_in_float32(self, signature: str, inputs: Arrays) -> Arrays | None:
        return self._widened_session and self._run(self._widened_session, signature, inputs)

    def _run(self, session: Any, signature: str, inputs: Arrays) -> Arrays:
        found = self._signature_defs[signature]
        feeds = {found.inputs[name].name: array for name, array in inputs.items()}
        return run_session(session, {name: info.name for name, info in found.outputs.items()}, feeds)

    @cached_property
    def _session(self) -> Any:
        return self._new_session(self._meta_graph)

    @cached_property
    def _widened_session(self) -> Any:
        widened = None if self._stand_ins else exported.widened(self._meta_graph)
        return widened and self._new_session(widened)

    def _new_session(self, meta_graph: Any) -> Any:
        session = plain_session(tf.Graph())
        with session.graph.as_default(), self._loading(meta_graph) as (folder, tags):
            tf.compat.v1.saved_model.load(session, tags, folder, clear_devices=True)
        return session

    @cached_property
    def _loaded(self) -> Any:
        with self._loading(self._meta_graph) as (folder, tags):
            return tf.saved_model.load(folder, tags)

    @contextmanager
    def _loading(self, meta_graph: Any) -> Iterator[tuple[str, list[str]]]:
        try:
            with exported.runnable(self._folder, meta_graph, meta_graph is not self._meta_graph) as folder:
                yield str(folder), list(self._meta_graph.meta_info_def.tags)
        except (tf.errors.OpError, OSError, RuntimeError, ValueError) as error:
            raise ColdchainError(
                f"TensorFlow cannot load the SavedModel: {own_words(error)} Export it again."
            ) from error

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        """tf.saved_model.save copies each variable of Keras 3, and has the checkpoint restore the copy alone."""
        node_defs = {node_def.name: node_def for node_def in self._meta_graph.graph_def.node}
        found = {}
        for assignment in (each for each in node_defs.values() if each.op == "AssignVariableOp"):
            copy, read = (node_defs.get(name) for name in assignment.input[:2])
            original = node_defs.get(read.input[0]) if read and read.op == "ReadVariableOp" else None
            if copy and original and shared_name(original) not in self._assigned:
                found[shared_name(original)] = shared_name(copy)
        return found

    @cached_property
    def _restoring(self) -> list[Node]:
        return self._reached_by(self._meta_graph.saver_def.restore_op_name, {})

    @cached_property
    def _initializing(self) -> tuple[list[Node], dict[Value, Path]]:
        feeds, assets = {}, {}
        packed = self._meta_graph.collection_def.get("saved_model_assets")
        older = [AssetFileDef.FromString(item.value) for item in packed.any_list.value] if packed else []
        for asset in self._meta_graph.asset_file_def or older:
            file = self._folder / "assets" / asset.filename
            if Path(asset.filename).is_absolute() or ".." in file.relative_to(self._folder).parts or not file.exists():
                raise ColdchainError(f"The SavedModel has no asset {asset.filename!r} in it. Copy its whole folder.")
            feeds[asset.tensor_info.name] = path = ops.placeholder("string", (), asset.filename)
            assets[path] = file
        return self._reached_by(_init_op(self._meta_graph), feeds), assets

    @cached_property
    def _assigned(self) -> dict[str, Value]:
        """What each variable is given when the model is loaded: first from the checkpoint, then by the init op."""
        return {
            node.inputs[0].node.name: node.inputs[1]
            for node in (*self._restoring, *self._initializing[0])
            if node.op in ("Assign", "AssignVariableOp")
        }

    def _reached_by(self, op: str | None, feeds: dict[str, Value]) -> list[Node]:
        return Inliner(self._meta_graph.graph_def).run(feeds, {}, [op] if op else []).reached


def _init_op(meta_graph: Any) -> str | None:
    """TensorFlow has kept it in three places over the years."""
    signature = meta_graph.signature_def.get(INIT_SIGNATURE)
    listed = [meta_graph.collection_def.get(key) for key in ("saved_model_main_op", "legacy_init_op")]
    found = [signature.outputs[INIT_SIGNATURE].name] if signature else []
    found += [name for collection in listed if collection for name in collection.node_list.value]
    return found[0].partition(":")[0] if found else None


def _numbers_in_order(name: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]
