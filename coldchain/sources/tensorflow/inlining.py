"""Walk a GraphDef from the tensors that are wanted, into one graph of ours without calls or control dependencies.

Nothing is run, and what the wanted tensors do not reach, such as training functions, is never looked at.
A variable's handle is taken for its value. That is right as long as nothing assigns to it, which
`refusals` makes sure of, and it lets variables pass through calls, loops and branches like any tensor.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from coldchain.core.errors import UnsupportedError
from coldchain.graph import constants, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.graph.table import CONTROL_FLOW, LEAVES
from coldchain.sources.tensorflow import assertions
from coldchain.sources.tensorflow.opened import Inlined
from coldchain.tensorflow import attributes
from coldchain.tensorflow.from_tensorflow import in_full, in_order
from coldchain.tensorflow.private import op_def_registry

Results = Sequence[Value | None]
"""None is a result in a TensorFlow 1 branch that is not taken."""

SAVED = "SavedVariable"
"""The op that stands for a variable until its value is read. Its name is the variable's."""

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
LEAVES = (SAVED, "HashTableV2", *LEAVES)
PASSED_ON = (
    *("Identity", "IdentityN", "RefIdentity", "Snapshot", "StopGradient", "PreventGradient", "GuaranteeConst"),
    *("ReadVariableOp", "PlaceholderWithDefault", "CheckNumerics", "CheckNumericsV2", "Print", "XlaSharding"),
)
RENAMED = {
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
    "RefSwitch": "Switch",
    "RefMerge": "Merge",
    **{op: f"{op}V2" for op in ("HashTable", "LookupTableFind", "LookupTableSize", "LookupTableImport")},
    **{op: f"{op}V2" for op in ("InitializeTable", "InitializeTableFromTextFile")},
}


class Inliner:
    def __init__(self, graph_def: Any) -> None:
        self._top = {node_def.name: node_def for node_def in graph_def.node}
        self._library = {function.signature.name: function for function in graph_def.library.function}
        self.reached: list[Node] = []  # every op that would run, whether or not a result needs it
        self.checks: list[Node] = []  # of the graph or function that is being walked

    def run(self, feeds: Mapping[str, Value], outputs: Mapping[str, str], effects: Iterable[str] = ()) -> Inlined:
        """As `Session.run`. `outputs` are the tensors that are wanted, by name, and `effects` further ops to run."""
        results = self._walk(self._top, feeds, [*outputs.values(), *(f"^{effect}" for effect in effects)])
        return Inlined(dict(zip(outputs, results, strict=True)), self.reached, self.checks)

    def _walk(self, node_defs: Mapping[str, Any], feeds: Mapping[str, Value], fetches: Sequence[str]) -> list[Value]:
        """A fetch that starts with ^ names an op to run, and has no result."""
        fed = {in_full(tensor): value for tensor, value in feeds.items()}
        values: dict[str, Value | None] = {}
        not_taken: set[str] = set()

        def value(tensor: str) -> Value | None:
            return fed.get(in_full(tensor)) or values.get(in_full(tensor))

        for node_def in in_order(node_defs, fed, fetches):
            operands = [value(tensor) for tensor in node_def.input if not tensor.startswith("^")]
            live = [operand for operand in operands if operand]
            is_merge = node_def.op in ("Merge", "RefMerge")
            if not live if is_merge else live != operands or not_taken.intersection(node_def.input):
                not_taken.add(f"^{node_def.name}")
                continue
            results: Results
            if is_merge and len(live) == 1 and not live[0].op.endswith("Enter"):
                results = [live[0], ops.const(operands.index(live[0]), "int32")]
            else:
                results = self._results(node_def, live)
            values.update(zip(self._result_names(node_def, node_defs, len(results)), results, strict=True))
        return [_taken(value(tensor), tensor) for tensor in fetches if not tensor.startswith("^")]

    def _result_names(self, node_def: Any, node_defs: Mapping[str, Any], count: int) -> list[str]:
        if node_defs is self._top:
            return [f"{node_def.name}:{index}" for index in range(count)]
        if node_def.op in self._library:
            return [f"{node_def.name}:{out.name}:0" for out in self._library[node_def.op].signature.output_arg]
        return attributes.result_names(node_def)

    def _results(self, node_def: Any, operands: list[Value]) -> Results:
        op, attr = RENAMED.get(node_def.op, node_def.op), node_def.attr
        if op == "Assert":
            self.checks += assertions.of_assert(node_def.name, operands)
            return []
        if op.startswith("CheckNumerics"):
            self.checks.append(assertions.of_numerics(operands[0], attr["message"].s))
        if op in PASSED_ON:
            return operands if op == "IdentityN" else operands[:1]
        if op in CALLS or op in self._library:
            return self._call(attr["f"].func.name if op in CALLS else op, operands)
        if op in CONTROL_FLOW:
            return self._loop(node_def, operands) if op.endswith("While") else self._branch(node_def, operands)
        if op == "Const":
            array = attributes.decode(attr["value"], "tensor", _no_function)
            return [ops.const(array, name=node_def.name)]
        if op in VARIABLES:
            return Node(SAVED, [], [(_dtype(attr["dtype"].type), None)], name=shared_name(node_def)).outputs
        if op in ("VarIsInitializedOp", "IsVariableInitialized"):
            return [ops.const(True)]
        if op == "ResourceGather":
            axis = attr["batch_dims"].i if "batch_dims" in attr else 0
            return [
                ops.emit("GatherV2", [*operands, ops.const(axis, "int32")], operands[0].dtype, None, batch_dims=axis)
            ]
        if op == "Switch" and (taken := constants.scalar(operands[1])) is not None:
            return [None, operands[0]] if taken else [operands[0], None]
        if op_def_registry.get(op) is None:
            self.require_core_ops()
        self.reached.append(_plain_node(op, node_def, operands))
        if op == "LookupTableFindV2":  # TensorFlow infers no shape for it
            found = self.reached[-1].output
            return [ops.emit("Reshape", [found, ops.shape_of(operands[1])], found.dtype, None)]
        return self.reached[-1].outputs

    def require_core_ops(self) -> None:
        bodies = (self._top.values(), *(function.node_def for function in self._library.values()))
        used = {node_def.op for body in bodies for node_def in body} - self._library.keys()
        if custom := ", ".join(sorted(op for op in used if op_def_registry.get(op) is None)):
            raise UnsupportedError(
                f"The model needs ops that are not core TensorFlow ops: {custom}. "
                "Export it without the library that they come from, such as TensorFlow Text."
            )

    def _call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        function = self._library[name]
        fed = {argument.name: value for argument, value in zip(function.signature.input_arg, arguments, strict=True)}
        node_defs = {node_def.name: node_def for node_def in function.node_def}
        # Old functions list no control results: whatever has state runs.
        effects = sorted(function.control_ret.values()) or [
            name for name, each in node_defs.items() if _has_state(each)
        ]
        returned = [function.ret[result.name] for result in function.signature.output_arg]
        return self._walk(node_defs, fed, [*returned, *(f"^{effect}" for effect in effects)])

    def _function(self, name: str, passed: Sequence[Value], held: set[int]) -> Graph:
        """A function that holds the weights and tables at the positions `held`, and is passed the rest."""
        arguments = [value if at in held else ops.placeholder(value.dtype, None) for at, value in enumerate(passed)]
        outer, self.checks = self.checks, []
        results = self._call(name, arguments)
        inner, self.checks = self.checks, outer
        return Graph(
            {str(at): value for at, value in enumerate(arguments) if at not in held},
            {str(at): value for at, value in enumerate(results)},
            inner,
        )

    def _branch(self, node_def: Any, operands: list[Value]) -> Results:
        (choice, *passed), attr = operands, node_def.attr
        is_case = node_def.op.endswith("Case")
        named = attr["branches"].list.func if is_case else [attr["else_branch"].func, attr["then_branch"].func]
        if choice.inferred_shape == () and constants.scalar(choice) in range(len(named)):
            return self._call(named[int(constants.scalar(choice) or 0)].name, passed)
        held = {at for at, value in enumerate(passed) if value.op in LEAVES}
        branches = [self._function(function.name, passed, held) for function in named]
        attrs = {"branches": branches} if is_case else {"else_branch": branches[0], "then_branch": branches[1]}
        dtypes = [value.dtype for value in branches[0].outputs.values()]
        kept = [value for at, value in enumerate(passed) if at not in held]
        results = zip(dtypes, _declared_shapes(node_def, len(dtypes)), strict=True)
        node = Node(_stateless(node_def.op), [choice, *kept], results, attrs, node_def.name)
        node, found = assertions.out_of_branches(node, branches)
        self.checks += found
        return node.outputs[: len(dtypes)]

    def _loop(self, node_def: Any, passed: list[Value]) -> Results:
        names = {role: node_def.attr[role].func.name for role in ("cond", "body")}
        held = {at for at in _unchanged(self._library[names["body"]]) if passed[at].op in LEAVES}
        functions = {role: self._function(name, passed, held) for role, name in names.items()}
        functions["body"].outputs = {at: functions["body"].outputs[at] for at in functions["body"].inputs}
        shapes = _declared_shapes(node_def, len(passed))
        carried = [at for at in range(len(passed)) if at not in held]
        results = [(passed[at].dtype, shapes[at]) for at in carried]
        loop = Node(_stateless(node_def.op), [passed[at] for at in carried], results, functions, node_def.name)
        loop, found = assertions.out_of_loop(loop)
        self.checks += found
        final = dict(zip(carried, loop.outputs, strict=False))
        return [final.get(at, value) for at, value in enumerate(passed)]


def _plain_node(op: str, node_def: Any, operands: list[Value]) -> Node:
    definition = attributes.definition(op)
    given = {attr.name: attr for attr in definition.attr if attr.name in node_def.attr}
    values = {attr.name: attr.default_value for attr in definition.attr} | {name: node_def.attr[name] for name in given}
    dtypes: list[int] = []
    for result in definition.output_arg:
        if result.type_list_attr:
            dtypes += values[result.type_list_attr].list.type
        else:
            count = values[result.number_attr].i if result.number_attr else 1
            dtypes += [result.type or values[result.type_attr].type] * count
    node = Node(op, operands, [(_dtype(dtype), None) for dtype in dtypes], name=node_def.name)
    implied = attributes.implied(node)
    for name, attr in given.items():
        if "func" in attr.type and (values[name].func.name or values[name].list.func):
            node.attrs[name] = [Graph({}, {})]  # refused if it is needed
        elif name not in implied:
            node.attrs[name] = attributes.decode(values[name], attr.type, _no_function)
    if op == "HashTableV2":
        node.name = shared_name(node_def)
    return node


def _unchanged(body: Any) -> list[int]:
    """The positions of the arguments that a loop's body returns as they came."""
    identities = {f"{each.name}:output:0": each.input[0] for each in body.node_def if each.op == "Identity"}

    def origin(tensor: str) -> str:
        return origin(identities[tensor]) if tensor in identities else tensor

    pairs = zip(body.signature.input_arg, body.signature.output_arg, strict=True)
    return [at for at, (argument, result) in enumerate(pairs) if origin(body.ret[result.name]) == argument.name]


def _declared_shapes(node_def: Any, count: int) -> list[Any]:
    shapes = attributes.decode(node_def.attr["output_shapes"], "list(shape)", _no_function)
    return [None if shape is None else tuple(shape) for shape in shapes] or [None] * count


def _stateless(op: str) -> str:
    """What is left in a function only reads."""
    return f"Stateless{op.removeprefix('Stateless')}"


def _has_state(node_def: Any) -> bool:
    definition = op_def_registry.get(node_def.op)
    return definition is None or bool(definition.is_stateful)


def shared_name(node_def: Any) -> str:
    shared = node_def.attr["shared_name"].s if "shared_name" in node_def.attr else b""
    return str(shared.decode(errors="replace") or node_def.name)


def _dtype(number: int) -> str:
    return str(tf.as_dtype(number).base_dtype.name)


def _taken(value: Value | None, tensor: str) -> Value:
    if value is None:
        raise UnsupportedError(
            f"{tensor} follows a TensorFlow 1 loop, or lies in a branch that is never taken. "
            "Export the model after tf.compat.v1.enable_control_flow_v2(), or without that tensor."
        )
    return value


def _no_function(name: str) -> Graph:
    raise AssertionError(f"{name} is a function where a plain attribute was expected")
