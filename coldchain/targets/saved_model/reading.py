"""Any SavedModel's protobuf, read without running any of it."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Signature, TensorSpec
from coldchain.graph.ir import Shape
from coldchain.targets.base import Description
from coldchain.tensorflow.private import parse_saved_model


def serving_graph(folder: Path) -> Any:
    """The MetaGraph that a server would load."""
    if not tf.saved_model.contains_saved_model(folder):
        inside = sorted(str(file.parent.relative_to(folder)) for file in folder.glob("*/saved_model.pb"))
        hint = f"Point at one of the folders in it: {', '.join(inside)}." if inside else "Point at the folder that has."
        raise ColdchainError(f"This is not a SavedModel: it has no saved_model.pb. {hint}")
    try:
        meta_graphs = parse_saved_model(str(folder)).meta_graphs
    except OSError as error:
        raise ColdchainError("saved_model.pb is truncated or damaged. Save or copy the model again.") from error
    serving = [each for each in meta_graphs if list(each.meta_info_def.tags) == ["serve"]] or meta_graphs
    if len(serving) != 1:
        tags = [list(each.meta_info_def.tags) for each in meta_graphs]
        raise ColdchainError(f"The SavedModel has graphs tagged {tags}. Export one with the tag `serve` alone.")
    return serving[0]


def signature_defs(meta_graph: Any) -> dict[str, Any]:
    """Without the pseudo-signatures in which TensorFlow keeps its init and train ops."""
    return {name: found for name, found in sorted(meta_graph.signature_def.items()) if not name.startswith("__saved_")}


def node_defs(meta_graph: Any) -> Iterator[Any]:
    yield from meta_graph.graph_def.node
    for function in meta_graph.graph_def.library.function:
        yield from function.node_def


def type_of(tensor_info: Any) -> tuple[str, Shape | None]:
    shape = tf.TensorShape(tensor_info.tensor_shape)
    dtype = tf.as_dtype(tensor_info.dtype).base_dtype.name if tensor_info.dtype else "composite"
    return dtype, None if shape.rank is None else tuple(shape.as_list())


def specs(tensor_infos: Any) -> dict[str, TensorSpec]:
    types = {name: type_of(info) for name, info in sorted(tensor_infos.items())}
    return {
        name: TensorSpec(dtype=dtype, shape=shape and tuple("any" if size is None else size for size in shape))
        for name, (dtype, shape) in types.items()
    }


def saved_variables(folder: Path) -> dict[str, tuple[Any, list[int]]]:
    """The type and shape of each tensor in the variables file."""
    if not (folder / "variables" / "variables.index").exists():
        return {}
    try:
        reader = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise ColdchainError("variables/variables.index is damaged. Save or copy the model again.") from error
    dtypes = reader.get_variable_to_dtype_map()
    return {key: (dtypes[key], shape) for key, shape in reader.get_variable_to_shape_map().items()}


def describe(folder: Path) -> Description:
    meta_graph = serving_graph(folder)
    literals = [node.attr["value"].tensor for node in node_defs(meta_graph) if node.op == "Const"]
    tensors = [(tf.as_dtype(each.dtype), [axis.size for axis in each.tensor_shape.dim]) for each in literals]
    weight_bytes: Counter[str] = Counter()
    for dtype, shape in [*tensors, *saved_variables(folder).values()]:
        if dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool:
            weight_bytes[dtype.name] += math.prod(shape) * dtype.size
    return Description(
        signatures={
            name: Signature(inputs=specs(found.inputs), outputs=specs(found.outputs))
            for name, found in signature_defs(meta_graph).items()
        },
        ops=dict(Counter(node.op for node in node_defs(meta_graph))),
        weight_bytes=dict(weight_bytes),
    )
