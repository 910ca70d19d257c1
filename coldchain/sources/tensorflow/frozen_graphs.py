"""A frozen GraphDef. It has no signature, so its inputs and outputs are those that the config names, or its ends."""

from functools import cached_property
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from coldchain.core.errors import ColdchainError
from coldchain.graph.ir import DEFAULT_ENTRY, Node, Shape, Value
from coldchain.sources.tensorflow import old_loops, refusals
from coldchain.sources.tensorflow.binding import Request
from coldchain.sources.tensorflow.inlining import VARIABLES, Inliner
from coldchain.sources.tensorflow.opened import Inlined, OpenedSource, Startup
from coldchain.sources.tensorflow.saved_models import FILLS
from coldchain.store.arrays import Array, Arrays
from coldchain.tensorflow.calling import own_words, plain_session, run_session
from coldchain.tensorflow.from_tensorflow import in_full, in_order

NEVER_OUTPUTS = ("Const", "Placeholder", "PlaceholderWithDefault", "HashTable", "HashTableV2", *VARIABLES)
LAST_WITHOUT_SCALARS = 21  # up to this version of GraphDef, a placeholder's empty shape meant any shape
MOST_LISTED = 8


class OpenedGraphDef(OpenedSource):
    def __init__(self, path: Path, request: Request) -> None:
        self._name = path.name
        self._graph_def = _parsed(path)
        self._node_defs = {node_def.name: node_def for node_def in self._graph_def.node}
        self._wishes = request.entries
        self.signatures = list(request.entries) or [DEFAULT_ENTRY]

    def inputs(self, signature: str) -> dict[str, tuple[str, Shape | None]]:
        """The config may name any tensor, which cuts off what comes before it."""
        named = [name for name in self._wishes[signature].inputs if self._has(name)]
        needed = in_order(self._node_defs, named, self._outputs(signature))
        return {name: self._type(name) for name in [*named, *sorted(n.name for n in needed if n.op == "Placeholder")]}

    def inline(self, signature: str, feeds: dict[str, Value]) -> Inlined:
        inliner = Inliner(old_loops.as_functions(self._graph_def, self._graph))
        return inliner.run(feeds, {name: name for name in self._outputs(signature)})

    def variable(self, name: str) -> tuple[str, Array]:
        raise ColdchainError(
            f"{self._name} is not frozen: it has the variable {name}, whose value is in a checkpoint. "
            "Freeze it with convert_variables_to_constants, or export a SavedModel."
        )

    def startup(self, needed: list[Node]) -> Startup:
        reached = Inliner(self._graph_def).run({}, {}, self._fills).reached
        refusals.check_loading(reached)
        return Startup([node for node in reached if node.op in FILLS])

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        fetches = {name: in_full(name) for name in self._outputs(signature)}
        return run_session(self._session, fetches, {in_full(name): array for name, array in inputs.items()})

    def _outputs(self, signature: str) -> list[str]:
        if named := self._wishes[signature].outputs:
            if missing := [name for name in named.values() if not self._has(name)]:
                raise ColdchainError(
                    f"`outputs` asks for {', '.join(missing)}, which {self._name} does not have. "
                    f"It ends in {', '.join(self._ends[:MOST_LISTED])}."
                )
            return list(dict.fromkeys(named.values()))
        if not self._ends:
            raise ColdchainError(f"Nothing in {self._name} looks like an output. Name its tensors in `outputs`.")
        return self._ends

    @cached_property
    def _ends(self) -> list[str]:
        """What depends on an input, and is read by nothing."""
        graph = self._graph
        fed: set[Any] = set()
        pending = [op for op in graph.get_operations() if op.type == "Placeholder"]
        while pending:
            if (op := pending.pop()) not in fed:
                fed.add(op)
                pending += [reader for tensor in op.outputs for reader in tensor.consumers()]
        waited_for = {earlier for op in graph.get_operations() for earlier in op.control_inputs}
        return [
            tensor.name.removesuffix(":0")
            for op in graph.get_operations()
            if op in fed and op not in waited_for and op.type not in NEVER_OUTPUTS and not _is_left_over(op)
            if not any(tensor.consumers() for tensor in op.outputs)
            for tensor in op.outputs
        ]

    def _has(self, name: str) -> bool:
        node, _, index = name.partition(":")
        count = len(self._graph.get_operation_by_name(node).outputs) if node in self._node_defs else 0
        return (index or "0") in map(str, range(count))

    def _type(self, name: str) -> tuple[str, Shape | None]:
        tensor = self._graph.get_tensor_by_name(in_full(name))
        is_open = tensor.shape.rank == 0 and self._graph_def.versions.producer <= LAST_WITHOUT_SCALARS
        shape = None if is_open or tensor.shape.rank is None else tuple(tensor.shape.as_list())
        return tensor.dtype.base_dtype.name, shape

    @cached_property
    def _fills(self) -> list[str]:
        return [name for name, each in self._node_defs.items() if each.op in FILLS or f"{each.op}V2" in FILLS]

    @cached_property
    def _graph(self) -> Any:
        Inliner(self._graph_def).require_core_ops()
        try:
            with tf.Graph().as_default() as graph:
                tf.graph_util.import_graph_def(self._graph_def, name="")
        except (tf.errors.OpError, ValueError) as error:
            raise ColdchainError(f"TensorFlow cannot read {self._name}: {own_words(error)} Freeze it again.") from error
        return graph

    @cached_property
    def _session(self) -> Any:
        session = plain_session(self._graph)
        session.run([self._graph.get_operation_by_name(name) for name in self._fills])
        return session


def _parsed(path: Path) -> Any:
    if path.is_dir() or path.name.startswith("saved_model.pb"):
        raise ColdchainError(f"{path.name} is not a frozen graph. For a SavedModel's folder, use `source.saved_model`.")
    data, graph_def = path.read_bytes(), tf.compat.v1.GraphDef()
    try:
        if data.lstrip().startswith((b"node", b"#", b"versions", b"library")):
            text_format.Parse(data, graph_def)
        else:
            graph_def.ParseFromString(data)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError):
        graph_def.Clear()
    if not graph_def.node:
        raise ColdchainError(f"{path.name} is truncated, or is not a frozen GraphDef. Save or copy it again.")
    for node_def in graph_def.node:
        node_def.ClearField("device")
    return graph_def


def _is_left_over(op: Any) -> bool:
    """Assertions, and TensorFlow 1's branches and loops, leave flags and counters that nothing reads."""
    return "AssertGuard" in op.name or op.type == "Exit" or (op.type == "Identity" and op.inputs[0].op.type == "Switch")
