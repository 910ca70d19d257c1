"""`writer: tensorflowjs`: the official package checks our graph's ops, quantizes its weights and writes the files.

That package imports Keras through TensorFlow. Our TensorFlow workers hide Keras, so this runs in a plain one.
"""

import os
from pathlib import Path

from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Layer
from coldchain.graph import constants
from coldchain.graph.ir import Model, Value
from coldchain.quantization.plan import Plan
from coldchain.quantization.quantizer import quantizing
from coldchain.quantization.weights import identity
from coldchain.targets.tfjs import topology
from coldchain.targets.tfjs.quantizing import scheme
from coldchain.targets.tfjs.reading import ENTRY_POINTS, MAIN_FILE


def write(model: Model, plan: Plan, folder: Path) -> list[Layer]:
    os.environ["TFDF_DISABLE_WELCOME_MESSAGE"] = "1"  # a dependency's greeting imports IPython if output is piped
    import tensorflow as tf
    from google.protobuf.json_format import MessageToDict, ParseDict
    from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
    from tensorflowjs.converters import tf_saved_model_conversion_v2 as converter

    ((entry, graph),) = model.entries.items()
    stored: dict[str, Value] = {}

    def weight_name(value: Value) -> str:
        name = f"weights/{identity(value)[:16]}"
        stored.setdefault(name, value)
        return name

    document = topology.document(graph, model.initializer, weight_name)
    graph_def = ParseDict(document["modelTopology"], tf.compat.v1.GraphDef())
    if unknown := converter.validate(graph_def, skip_op_check=False, strip_debug_ops=False):
        raise UnsupportedError(f"tensorflowjs does not accept {', '.join(sorted(unknown))}. Leave `writer` out.")

    names_by_type: dict[str, list[str]] = {}
    with quantizing(model, plan, scheme(plan.mode, by_channel=False)) as quantizer:
        for weight in dict.fromkeys(quantizer.weights.values()):
            if storage := quantizer.storage(weight):
                names_by_type.setdefault(storage.dtype, []).append(weight_name(weight.value))

    converter.write_artifacts(
        MessageToDict(graph_def),
        [[{"name": name, "data": constants.evaluate(value)} for name, value in stored.items()]],
        str(folder / MAIN_FILE),
        tf.__version__,
        ParseDict(document["signature"], SignatureDef()),
        quantization_dtype_map=names_by_type,
        initializer_graph_def=ParseDict(document.get("modelInitializer", {}), tf.compat.v1.GraphDef()),
        metadata=document["userDefinedMetadata"] | {ENTRY_POINTS: {entry: MAIN_FILE}},
    )
    return list(quantizer.layers.values())
