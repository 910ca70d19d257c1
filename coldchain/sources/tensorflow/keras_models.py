"""A Keras model, traced for inference."""

from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.graph import ops
from coldchain.graph.ir import DEFAULT_ENTRY, Node, Shape, Value
from coldchain.sources import names
from coldchain.sources.tensorflow.inlining import SAVED, Inliner
from coldchain.sources.tensorflow.keras_files import load
from coldchain.sources.tensorflow.keras_state import RecurrentState
from coldchain.sources.tensorflow.opened import Inlined, OpenedSource, Startup
from coldchain.store.arrays import Array, Arrays
from coldchain.tensorflow.calling import call_by_name, own_words, without_grappler


class OpenedKerasModel(OpenedSource):
    ordered_inputs = True

    def __init__(self, path: Path) -> None:
        self.signatures = [DEFAULT_ENTRY]
        self._path = path
        self._model = load(path)
        self._structure = _input_structure(self._model)
        self._variables: dict[str, Any] = {}
        self._tables: dict[str, Any] = {}
        self._functions: dict[int, Any] = {}
        self._states = {id(self._model): RecurrentState(self._model)}
        self.state = self._states[id(self._model)].feeds

    def inputs(self, signature: str) -> dict[str, tuple[str, Shape | None]]:
        leaves = keras.tree.flatten_with_path(self._structure)
        if not all(_is_dense(tensor) for _, tensor in leaves):
            raise UnsupportedError("The Keras model has sparse or ragged inputs. Build it on dense ones.")
        keyed = isinstance(self._structure, dict)
        paths = [tuple(map(str, path)) if keyed else (tensor.name,) for path, tensor in leaves]
        types = [(tf.as_dtype(tensor.dtype).name, tuple(tensor.shape)) for _, tensor in leaves]
        return dict(zip(names.flat_names(paths), types, strict=True)) | self._states[id(self._model)].inputs

    def inline(self, signature: str, feeds: dict[str, Value]) -> Inlined:
        specs = [tf.TensorSpec(value.inferred_shape, value.dtype) for value in feeds.values()]
        try:
            function = self._function(self._in_float32).get_concrete_function(*specs)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise ColdchainError(f"The Keras model cannot be traced: {own_words(error)} Check `inputs`.") from error
        variables = {id(variable.handle): variable for variable in function.variables}
        captured = [self._captured(tensor, variables.get(id(tensor))) for tensor in function.captured_inputs]
        fed = dict(zip((tensor.name for tensor in function.inputs), (*feeds.values(), *captured), strict=True))
        outputs = function.structured_outputs
        if composite := [name for name, output in outputs.items() if not isinstance(output, tf.TensorSpec | tf.Tensor)]:
            raise UnsupportedError(f"The output {', '.join(composite)} is sparse or ragged. Make it dense.")
        tensors = (tensor.name for tensor in function.outputs)
        by_name = dict(zip(sorted(outputs), tensors, strict=True))  # TensorFlow flattens a dict by key
        effects = sorted(op.name for op in function.graph.control_outputs)
        inlined = Inliner(function.graph.as_graph_def()).run(fed, by_name, effects)
        return Inlined({name: inlined.outputs[name] for name in outputs}, inlined.reached, inlined.checks)

    def variable(self, name: str) -> tuple[str, Array]:
        variable = self._variables[name]
        return name, np.asarray(variable.numpy(), variable.dtype.as_numpy_dtype)

    def startup(self, needed: list[Node]) -> Startup:
        """Keras has filled the tables already. Their types show in how they are used."""
        fills = {}
        for find in (node for node in needed if node.op == "LookupTableFindV2"):
            table, key_dtype, value_dtype = find.inputs[0], find.inputs[1].dtype, find.output.dtype
            table.node.attrs = {"key_dtype": key_dtype, "value_dtype": value_dtype}
            if table not in fills:
                handle = self._tables[table.node.name]
                pairs = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype)
                keys, values = (tensor.numpy() for tensor in pairs)
                order = np.argsort(keys)  # a table's own order differs from one process to the next
                operands = [table, ops.const(keys[order], name="keys"), ops.const(values[order], name="values")]
                fills[table] = Node("LookupTableImportV2", operands, [])
        return Startup(list(fills.values()))

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        return self._predict(self._model, inputs)

    def call_in_float32(self, signature: str, inputs: Arrays) -> Arrays | None:
        return None if self._in_float32 is self._model else self._predict(self._in_float32, inputs)

    @cached_property
    def _in_float32(self) -> Any:
        """A mixed-precision model has float32 weights, and is released computing in float32 too."""
        if not _mixed_layers(self._model):
            return self._model
        model = load(self._path)
        for layer in _mixed_layers(model):
            if isinstance(layer, keras.Layer):
                layer.dtype_policy = "float32"
            else:
                layer._set_dtype_policy("float32")  # Keras 2 has no public way
        self._states[id(model)] = RecurrentState(model)
        return model

    def _function(self, model: Any) -> Any:
        return tf.function(lambda *xs: self._apply(model, list(xs)), autograph=False, reduce_retracing=True)

    def _predict(self, model: Any, inputs: Arrays) -> Arrays:
        """In a graph, as `predict` does. Some layers, such as Resizing on integers, answer otherwise when eager."""
        order = self.inputs(DEFAULT_ENTRY)
        function = self._functions.setdefault(id(model), self._function(model))  # never the trace that is converted
        with without_grappler():
            return call_by_name(lambda **tensors: function(*(tensors[name] for name in order)), inputs)

    def _apply(self, model: Any, tensors: list[Any]) -> dict[str, Any]:
        state, count = self._states[id(model)], len(tensors) - len(self.state)
        state.current = dict(zip(self.state, tensors[count:], strict=True))
        outputs = model(keras.tree.pack_sequence_as(self._structure, tensors[:count]), training=False)
        leaves = keras.tree.flatten_with_path(outputs)
        prefix = () if isinstance(outputs, dict) else ("output",)
        flat = names.flat_names([(*prefix, *map(str, path)) for path, _ in leaves])
        named = dict(zip(flat, (tensor for _, tensor in leaves), strict=True))
        return named | {new: state.current[name] for name, new in self.state.items()}

    def _captured(self, tensor: Any, variable: Any) -> Value:
        if variable is not None:
            name = variable.name.removesuffix(":0")
            while self._variables.setdefault(name, variable) is not variable:
                name += "_"
            return Node(SAVED, [], [(variable.dtype.name, None)], name=name).output
        if tensor.dtype != tf.resource:
            return ops.const(np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype))
        name = f"lookup_{len(self._tables)}"
        self._tables[name] = tensor
        return Node("HashTableV2", [], [("resource", ())], name=name).output


def _input_structure(model: Any) -> Any:
    try:
        return getattr(model, "_functional", model).input  # a Sequential model keeps its inputs' structure there
    except (AttributeError, ValueError) as error:
        raise ColdchainError(
            "The Keras model has no inputs. Start it with keras.Input(...), and save it again."
        ) from error


def _is_dense(tensor: Any) -> bool:
    if isinstance(tensor, keras.KerasTensor):
        return not (tensor.sparse or tensor.ragged)
    return isinstance(tensor.type_spec, tf.TensorSpec)


def _mixed_layers(model: Any) -> list[Any]:
    return [layer for layer in model._flatten_layers() if layer.dtype_policy.name.startswith("mixed_")]
