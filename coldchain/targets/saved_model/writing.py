"""A model as one MetaGraph with signatures, and no object graph."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from coldchain.core.records import Layer
from coldchain.graph import constants
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.quantization.plan import Plan
from coldchain.quantization.quantizer import Quantizer, quantizing
from coldchain.quantization.weights import MIN_SIZE, identity
from coldchain.store import blobs
from coldchain.targets.saved_model.assembling import assemble
from coldchain.targets.saved_model.variables import VariablesFile
from coldchain.targets.saved_model.weights import Weights, inline, scheme
from coldchain.tensorflow.private import strip_graph_default_valued_attrs
from coldchain.tensorflow.to_tensorflow import GraphDefWriter

INLINE_LIMITS = {"constants": 128 * 10**6, "variables": 8 * 10**6}
"""Above this many bytes of weights, the large ones go in the variables file. TensorFlow takes about 18 times a
constant's size to load and run it, but holds a variable once. 8 MB of constants still fit BigQuery's memory."""


def write(model: Model, plan: Plan, layout: str, folder: Path) -> list[Layer]:
    saved = SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add(meta_info_def={"tags": ["serve"], "tensorflow_version": tf.__version__})
    writer = GraphDefWriter()
    meta_graph.graph_def.CopyFrom(writer.graph_def)
    writer.graph_def = meta_graph.graph_def  # written in place, because a copy would double the weights

    variables = VariablesFile(folder)
    with quantizing(model, plan, scheme(plan.mode)) as quantizer:
        quantizer.transform()
        fits_inline = _constant_bytes(model, quantizer) <= INLINE_LIMITS[layout]
        weights = Weights(quantizer, inline if fits_inline else variables.place)
        for name, graph in model.entries.items():
            meta_graph.signature_def[name].CopyFrom(_signature(assemble(graph, weights), writer))
        if model.initializer:
            _add_initializer(assemble(model.initializer, weights), writer, meta_graph)
    variables.finish(writer, meta_graph)

    # An older TensorFlow refuses an attribute that it does not know, even at its default.
    strip_graph_default_valued_attrs(meta_graph)
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString(deterministic=True))
    for name, blob in model.assets.items():
        (folder / "assets").mkdir(exist_ok=True)
        shutil.copyfile(blobs.path(blob.digest), folder / "assets" / name)
    return list(quantizer.layers.values())


def _constant_bytes(model: Model, quantizer: Quantizer) -> int:
    """About what the constants take as stored."""
    bits = {
        value: storage.bits for value, weight in quantizer.weights.items() if (storage := quantizer.storage(weight))
    }
    sizes = {
        identity(value): (value.size or 0) * bits.get(value, 8 * np.dtype(value.dtype).itemsize) // 8
        for graph in model.graphs()
        for value in constants.split(graph)[1]
        if value.dtype != "string" and (value.size or 0) >= MIN_SIZE
    }
    return sum(sizes.values())


def _signature(graph: Graph, writer: GraphDefWriter) -> Any:
    def tensor_infos(values: dict[str, Value], tensors: dict[str, str]) -> dict[str, Any]:
        return {
            name: TensorInfo(
                name=tensors[name],
                dtype=tf.as_dtype(value.dtype).as_datatype_enum,
                tensor_shape=tf.TensorShape(value.inferred_shape).as_proto(),
            )
            for name, value in values.items()
        }

    exported = writer.add(graph)
    return SignatureDef(
        inputs=tensor_infos(graph.inputs, exported.inputs),
        outputs=tensor_infos(graph.outputs, exported.outputs),
        method_name=tf.saved_model.PREDICT_METHOD_NAME,
    )


def _add_initializer(graph: Graph, writer: GraphDefWriter, meta_graph: Any) -> None:
    """Loaders feed each asset's path and run the main op. Unlike an init signature, it is no entry point."""
    main = Node("NoOp", [], [], name="initialize")
    main.after = graph.effects
    exported = writer.add(Graph(graph.inputs, {}, [main]))
    meta_graph.collection_def["saved_model_main_op"].node_list.value.append(exported.effects[0])
    for filename, tensor in exported.inputs.items():
        meta_graph.asset_file_def.add(filename=filename, tensor_info={"name": tensor})
