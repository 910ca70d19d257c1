"""All that we use of TensorFlow's private modules, tested from 2.19 to 2.22."""

from tensorflow.python.framework import op_def_registry, versions
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.meta_graph import strip_graph_default_valued_attrs
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.saved_model.loader_impl import parse_saved_model

__all__ = [
    "convert_variables_to_constants_v2",
    "op_def_registry",
    "parse_saved_model",
    "strip_graph_default_valued_attrs",
    "tf_optimizer",
    "versions",
]
