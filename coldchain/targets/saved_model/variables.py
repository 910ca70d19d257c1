"""Large weights in the variables file, for models too large to hold them as constants."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from coldchain.graph import ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.store.arrays import Array
from coldchain.tensorflow.to_tensorflow import GraphDefWriter

SHARD_BYTES = 64 * 2**20


class VariablesFile:
    """Writes tensors a shard at a time, and gives the graph that restores them. Nothing else assigns to them."""

    def __init__(self, folder: Path) -> None:
        self._prefix = str(folder / "variables" / "variables")
        self._reads: dict[str, Value] = {}
        self._pending: dict[str, Array] = {}
        self._shards: list[str] = []

    def place(self, array: Array, name: str) -> Value:
        key, dtype = f"weight_{len(self._reads)}", array.dtype.name
        handle = ops.emit("VarHandleOp", [], "resource", (), dtype=dtype, shape=list(array.shape), shared_name=key)
        handle.node.name = name
        self._reads[key] = ops.emit("ReadVariableOp", [handle], dtype, array.shape)
        self._pending[key] = array
        if sum(waiting.nbytes for waiting in self._pending.values()) >= SHARD_BYTES:
            self._flush()
        return self._reads[key]

    def finish(self, writer: GraphDefWriter, meta_graph: Any) -> None:
        self._flush()
        if not self._shards:
            return
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=self._shards, destination_prefix=self._prefix, delete_old_dirs=False
        )
        prefix = ops.placeholder("string", (), "checkpoint")
        keys = [key.encode() for key in self._reads]
        operands = [prefix, ops.const(keys, "string"), ops.const([b""] * len(keys), "string")]
        reads = list(self._reads.values())
        restored = Node("RestoreV2", operands, [(read.dtype, read.shape) for read in reads]).outputs
        restore = Node("NoOp", [], [], name="restore")
        restore.after = [
            Node("AssignVariableOp", [read.node.inputs[0], tensor], [])
            for read, tensor in zip(reads, restored, strict=True)
        ]
        exported = writer.add(Graph({"prefix": prefix}, {}, [restore, *restore.after]))

        saver = meta_graph.saver_def
        saver.filename_tensor_name = saver.save_tensor_name = exported.inputs["prefix"]
        saver.restore_op_name, saver.version = exported.effects[0], saver.V2
        for read, assignment in zip(reads, exported.effects[1:], strict=True):
            variable = VariableDef(
                variable_name=writer.tensor(read.node.inputs[0]),
                snapshot_name=writer.tensor(read),
                initializer_name=assignment,
                is_resource=True,
            )
            meta_graph.collection_def["variables"].bytes_list.value.append(variable.SerializeToString())

    def _flush(self) -> None:
        if self._pending:
            self._shards.append(f"{self._prefix}-{len(self._shards)}")
            Path(self._prefix).parent.mkdir(exist_ok=True)
            tf.raw_ops.SaveV2(
                prefix=self._shards[-1],
                tensor_names=list(self._pending),
                shape_and_slices=[""] * len(self._pending),
                tensors=[tf.constant(array) for array in self._pending.values()],
            )
            self._pending.clear()
