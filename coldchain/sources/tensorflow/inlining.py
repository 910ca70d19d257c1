"""Walk a GraphDef from the tensors that are wanted, into one graph of ours without calls or control dependencies.

Nothing is run, and what the wanted tensors do not reach, such as training functions, is never looked at.
A variable's handle is taken for its value. That is right as long as nothing assigns to it, which
`refusals` makes sure of, and it lets variables pass through calls, loops and branches like any tensor.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from coldchain.errors import UnsupportedError
from coldchain.graph import attributes, constants, ops
from coldchain.graph.ir import Graph, Node, Value

Results = Sequence[Value | None]
"""None is a result in a TensorFlow 1 branch that is not taken."""

SAVED = "SavedVariable"
"""The op that stands for a variable until its value is read. Its name is the variable's."""

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
LEAVES = (SAVED, "HashTableV2", *constants.LEAVES)
PASSED_ON = (
    *("Identity", "IdentityN", "RefIdentity", "Snapshot", "StopGradient", "PreventGradient"),
    *("ReadVariableOp", "PlaceholderWithDefault", "CheckNumerics", "CheckNumericsV2", "Print"),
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

    def run(self, feeds: Mapping[str, Value], fetches: Sequence[str]) -> list[Value]:
        """As `Session.run`. A fetch that starts with ^ names an op to run, and has no result."""
        fed = {tensor if ":" in tensor else f"{tensor}:0": value for tensor, value in feeds.items()}
        return self._walk(self._top, fed, fetches)

    def _walk(self, node_defs: Mapping[str, Any], fed: Mapping[str, Value], fetches: Sequence[str]) -> list[Value]:
        done: dict[str, Results | None] = {}  # None: the node is in a branch that is not taken

        def value(tensor: str) -> Value | None:
            name, *where = tensor.split(":")
            given = fed.get(tensor) or fed.get(f"{tensor}:0")
            if given or (results := done.get(name)) is None:
                return given
            if len(where) == 2:  # within a function: node:argument:index
                node_def = node_defs[name]
                if node_def.op in self._library:
                    return results[
                        [out.name for out in self._library[node_def.op].signature.output_arg].index(where[0])
                    ]
                return results[attributes.result_names(node_def).index(tensor)]
            return results[int(where[0]) if where else 0]

        for node_def in _in_order(node_defs, fed, fetches):
            operands = [value(tensor) for tensor in node_def.input if not tensor.startswith("^")]
            live = [operand for operand in operands if operand]
            skipped = any(done.get(tensor[1:], ()) is None for tensor in node_def.input if tensor.startswith("^"))
            if node_def.op.endswith("Merge") and len(live) == 1 and live[0].op not in ("Enter", "RefEnter"):
                done[node_def.name] = [live[0], ops.const(operands.index(live[0]), "int32")]
            elif node_def.op.endswith("Merge"):
                done[node_def.name] = self._results(node_def, live) if live else None
            else:
                done[node_def.name] = None if skipped or live != operands else self._results(node_def, live)
        return [_taken(value(tensor), tensor) for tensor in fetches if not tensor.startswith("^")]

    def _results(self, node_def: Any, operands: list[Value]) -> Results:
        op, attr = RENAMED.get(node_def.op, node_def.op), node_def.attr
        if op in PASSED_ON:
            return operands
        if op in CALLS or op in self._library:
            return self._call(attr["f"].func.name if op in CALLS else op, operands)
        if op in attributes.CONTROL_FLOW:
            return self._loop(node_def, operands) if op.endswith("While") else self._branch(node_def, operands)
        if op == "Const":
            array = attributes.decode(attr["value"], "tensor", _no_function)
            return [ops.const(array, name=node_def.name)]
        if op in VARIABLES:
            return Node(SAVED, [], [(_dtype(attr["dtype"].type), None)], name=_shared_name(node_def)).outputs
        if op in ("VarIsInitializedOp", "IsVariableInitialized"):
            return [ops.const(True)]
        if op == "ResourceGather":
            axis = attr["batch_dims"].i if "batch_dims" in attr else 0
            return [
                ops.emit("GatherV2", [*operands, ops.const(axis, "int32")], operands[0].dtype, None, batch_dims=axis)
            ]
        if op == "Switch" and (taken := constants.scalar(operands[1])) is not None:
            return [None, operands[0]] if taken else [operands[0], None]
        self.reached.append(_plain_node(op, node_def, operands))
        return self.reached[-1].outputs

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
        return Graph(
            {str(at): value for at, value in enumerate(arguments) if at not in held},
            {str(at): value for at, value in enumerate(self._call(name, arguments))},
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
        return Node(_stateless(node_def.op), [choice, *kept], results, attrs, node_def.name).outputs

    def _loop(self, node_def: Any, passed: list[Value]) -> Results:
        names = {role: node_def.attr[role].func.name for role in ("cond", "body")}
        held = {at for at in _unchanged(self._library[names["body"]]) if passed[at].op in LEAVES}
        functions = {role: self._function(name, passed, held) for role, name in names.items()}
        functions["body"].outputs = {at: functions["body"].outputs[at] for at in functions["body"].inputs}
        shapes = _declared_shapes(node_def, len(passed))
        carried = [at for at in range(len(passed)) if at not in held]
        results = [(passed[at].dtype, shapes[at]) for at in carried]
        loop = Node(_stateless(node_def.op), [passed[at] for at in carried], results, functions, node_def.name)
        final = dict(zip(carried, loop.outputs, strict=True))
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
        node.name = _shared_name(node_def)
    return node


def _in_order(node_defs: Mapping[str, Any], fed: Mapping[str, Value], fetches: Sequence[str]) -> Iterable[Any]:
    """Each node after its inputs, but for the way back in a TensorFlow 1 loop."""

    def producers(tensors: Iterable[str]) -> list[tuple[str, bool]]:
        unfed = (tensor.lstrip("^") for tensor in tensors)
        names = (tensor.partition(":")[0] for tensor in unfed if tensor not in fed and f"{tensor}:0" not in fed)
        return [(name, False) for name in names][::-1]

    seen: set[str] = set()
    stack = producers(fetches)
    while stack:
        name, inputs_done = stack.pop()
        if inputs_done:
            yield node_defs[name]
        elif name not in seen:
            seen.add(name)
            stack += [(name, True), *producers(node_defs[name].input)]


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


def _shared_name(node_def: Any) -> str:
    shared = node_def.attr["shared_name"].s if "shared_name" in node_def.attr else b""
    return str(shared.decode(errors="replace") or node_def.name)


def _dtype(number: int) -> str:
    return str(tf.as_dtype(number).base_dtype.name)


def _taken(value: Value | None, tensor: str) -> Value:
    if value is None:
        raise UnsupportedError(f"{tensor} lies in a branch that is never taken. Export the model without it.")
    return value


def _no_function(name: str) -> Graph:
    raise AssertionError(f"{name} is a function where a plain attribute was expected")
