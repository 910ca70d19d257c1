"""From an opened source to a model: inline, refuse what has state, read the weights, infer the shapes."""

from collections import Counter

import numpy as np

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.core.records import Signature, TensorSpec
from coldchain.graph import ops, rewriting
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.rewriting import rewrite
from coldchain.graph.table import LEAVES
from coldchain.sources import guarding
from coldchain.sources.tensorflow import (
    assertions,
    binding,
    exported,
    old_loops,
    plain_ops,
    positions,
    refusals,
    tables,
)
from coldchain.sources.tensorflow.binding import Binding, Need, Request, Wishes
from coldchain.sources.tensorflow.inlining import SAVED
from coldchain.sources.tensorflow.opened import OpenedSource
from coldchain.tensorflow import from_tensorflow, to_tensorflow
from coldchain.tensorflow.calling import own_words

HALF = ("float16", "bfloat16")


def convert(program: OpenedSource, request: Request) -> tuple[Model, dict[str, Binding]]:
    chosen = binding.choose_signatures(request, program.signatures)
    entries = {name: _Entry(program, signature, wishes) for name, (signature, wishes) in chosen.items()}
    model = Model({name: entry.graph for name, entry in entries.items()})
    tables.add_initializer(model, program.startup(model.all_nodes()))

    weights: dict[str, Value] = {}

    @rewrite(SAVED)
    def read_variable(node: Node) -> Value:
        if node.name not in weights:
            label, array = program.variable(node.name)
            weights[node.name] = ops.const(array, name=label)
        return weights[node.name]

    rewriting.apply(model, [read_variable])
    model.entries = {name: _with_shapes(graph) for name, graph in model.entries.items()}
    for graph in model.entries.values():
        graph.effects += assertions.of_ensured_shapes(graph)
    rewriting.apply(model, [drop_known_shape, read_fixed_shape, *plain_ops.REWRITES])
    bindings = {}
    for name, graph in model.entries.items():
        is_exported = any(node.op == exported.CALL for node in graph.all_nodes())
        needs, unread = exported.read_modules(graph) if is_exported else ([], [])
        model.entries[name] = graph = _with_shapes(graph) if is_exported else graph
        needs += positions.bounds(graph)
        graph.effects += [guarding.check(graph, need.constraint, need.axes) for need in needs]
        bindings[name] = entries[name].binding(graph, needs, unread)
    labels = {weight.node.name for weight in weights.values()}
    for node in (node for graph in model.entries.values() for node in graph.nodes()):
        if node.op == "Const" and node.name in labels and node.output.dtype != "string":
            node.op = "Variable"  # only now, because constants help shape inference
    return model, bindings


def weight_bytes(model: Model) -> dict[str, int]:
    """By type. A weight that several graphs use counts once."""
    leaves = (node for node in model.all_nodes() if node.op in ("Variable", *LEAVES))
    sizes: Counter[str] = Counter()
    for weight in {node.attrs.get("memory_region_name", node.name): node.output for node in leaves}.values():
        if weight.dtype != "string":
            sizes[weight.dtype] += (weight.size or 0) * np.dtype(weight.dtype).itemsize
    return sizes


@rewrite("EnsureShape")
def drop_known_shape(node: Node) -> Value | None:
    """ensure_shape(x) = x, where x is known to have that shape."""
    return node.inputs[0] if node.inputs[0].inferred_shape == node.output.inferred_shape else None


@rewrite("Shape")
def read_fixed_shape(node: Node) -> Value | None:
    """This settles the assertions about sizes that are fixed."""
    shape = node.inputs[0].fixed_shape
    return None if shape is None else ops.const(shape, node.output.dtype)


class _Entry:
    def __init__(self, program: OpenedSource, signature: str, wishes: Wishes) -> None:
        self._source = signature
        self._inputs = binding.bind_inputs(program, signature, wishes)
        arguments = {name: _placeholder(name, spec) for name, (_, spec) in self._inputs.items()}
        types = {own: dtype for own, (dtype, _) in program.inputs(signature).items()}
        passed = {own: ops.cast(arguments[name], types[own]) for name, (own, _) in self._inputs.items()}
        inlined = program.inline(signature, passed)
        self._outputs = binding.bind_outputs(inlined.outputs, wishes)
        self._outputs |= {new: new for new in program.state.values() if new not in self._outputs.values()}
        released = {own: name for name, own in self._outputs.items()}
        self._state = {name: released[new] for name, new in program.state.items()}
        results = {name: inlined.outputs[own] for name, own in self._outputs.items()}
        results |= {name: ops.cast(value, "float32") for name, value in results.items() if value.dtype in HALF}
        self.graph = Graph(arguments, results, inlined.checks)

        refusals.check(f"The signature {signature}", inlined.reached, self.graph.all_nodes())
        fed = {value.node for value in arguments.values()}
        if unfed := [node.name for node in self.graph.nodes() if node.op == "Placeholder" and node not in fed]:
            raise UnsupportedError(
                f"The signature {signature} needs the placeholders {', '.join(unfed)}, which are not among its inputs. "
                "Export it again with them as inputs, or with tf.compat.v1.placeholder_with_default."
            )

    def binding(self, shaped: Graph, needs: list[Need], unread: list[str]) -> Binding:
        outputs = {name: binding.spec_of(value.dtype, value.inferred_shape) for name, value in shaped.outputs.items()}
        return Binding(
            signature=Signature(inputs={name: spec for name, (_, spec) in self._inputs.items()}, outputs=outputs),
            source=self._source,
            inputs={name: own for name, (own, _) in self._inputs.items()},
            outputs=self._outputs,
            state=self._state,
            needs=needs,
            unread=unread,
        )


def _placeholder(name: str, spec: TensorSpec) -> Value:
    shape = None if spec.shape is None else tuple(size if isinstance(size, int) else None for size in spec.shape)
    return ops.placeholder(spec.dtype, shape, name)


def _with_shapes(graph: Graph) -> Graph:
    try:
        graph = from_tensorflow.read(to_tensorflow.export(graph))
        return _with_shapes(graph) if old_loops.open_changing_sizes(graph) else graph
    except ValueError as error:
        raise ColdchainError(
            f"The model does not work on inputs of these shapes: {own_words(error)} Correct the shapes in `inputs`."
        ) from error
