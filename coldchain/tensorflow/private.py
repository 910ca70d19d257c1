"""All that we use of TensorFlow's private modules, tested from 2.19 to 2.22.

Freezing and Grappler take all that they need from here, so that they do not wait for the whole of TensorFlow.
"""

from typing import Any

from coldchain.tensorflow import startup

with startup.without_friends():
    startup.put_off_public_api()
    from tensorflow.core.framework import attr_value_pb2, function_pb2, graph_pb2
    from tensorflow.core.protobuf import config_pb2, meta_graph_pb2
    from tensorflow.python.eager.wrap_function import wrap_function
    from tensorflow.python.framework import op_def_registry, tensor_util, versions
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
    from tensorflow.python.framework.dtypes import as_dtype
    from tensorflow.python.framework.importer import import_graph_def
    from tensorflow.python.framework.meta_graph import strip_graph_default_valued_attrs
    from tensorflow.python.framework.ops import Graph
    from tensorflow.python.framework.tensor_shape import TensorShape
    from tensorflow.python.grappler import tf_optimizer
    from tensorflow.python.ops.variables import Variable
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

__all__ = [
    "Graph",
    "GraphForShapes",
    "TensorShape",
    "Variable",
    "as_dtype",
    "attr_value_pb2",
    "config_pb2",
    "convert_variables_to_constants_v2",
    "function_pb2",
    "graph_pb2",
    "import_graph_def",
    "meta_graph_pb2",
    "op_def_registry",
    "parse_saved_model",
    "strip_graph_default_valued_attrs",
    "tensor_util",
    "tf_optimizer",
    "versions",
    "wrap_function",
]


class GraphForShapes(Graph):  # type: ignore[misc]
    """Never runs, so an import need not place its nodes on devices or in loops, which is half of its time."""

    def _add_new_tf_operations(self, compute_devices: bool = True) -> list[Any]:
        for operation in self.new_operations():
            self._create_op_from_tf_operation(operation, compute_device=False)
        return []
