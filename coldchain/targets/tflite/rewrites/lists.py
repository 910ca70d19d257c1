"""Tensor lists, which Keras's recurrent layers and `tf.map_fn` use, as tensors with one row for each element."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from coldchain.graph import ops, rewriting
from coldchain.graph.ir import Model, Node, Shape, Value
from coldchain.graph.rewriting import rewrite
from coldchain.graph.table import BRANCHES, LOOPS
from coldchain.targets.tflite.rewrites.indexing import update_row


def _reserve(node: Node) -> Value:
    """A size that is unknown starts at 1, and the first element to be set broadcasts it."""
    shape = ops.vector([node.inputs[1], *(1 if size is None else size for size in node.output.shape[1:])])
    return ops.emit("Fill", [shape, ops.const(0, node.output.dtype)], node.output.dtype, node.output.shape)


def _set_item(node: Node) -> Value | None:
    rows, index, item = node.inputs
    if node.attrs.get("resize_if_index_out_of_bounds"):
        return None
    if None in rows.shape[1:]:
        rows = ops.broadcast_to(rows, [ops.sizes(rows)[0], *ops.sizes(item)])
    return update_row(rows, ops.reshape(index, [1]), item)


AS_TENSORS: dict[str, Callable[[Node], Value | None]] = {
    "TensorListFromTensor": lambda node: node.inputs[0],
    "TensorListGather": lambda node: ops.gather(node.inputs[0], node.inputs[1]),
    "TensorListGetItem": lambda node: ops.gather(node.inputs[0], node.inputs[1]),
    "TensorListLength": lambda node: ops.reshape(ops.vector(ops.sizes(node.inputs[0])[:1]), []),
    "TensorListReserve": _reserve,
    "TensorListSetItem": _set_item,
    "TensorListStack": lambda node: node.inputs[0],
}


@rewrite(*AS_TENSORS)
def list_as_tensor(node: Node) -> Value | None:
    if any(value.dtype == "variant" for value in (*node.inputs, *node.outputs)):
        return None
    return AS_TENSORS[node.op](node)


def densify(model: Model) -> None:
    """Give each list the type and shape of its elements, wherever it is handed to, then replace its ops."""
    nodes = model.all_nodes()
    same: dict[Value, list[Value]] = defaultdict(list)
    for group in (group for node in nodes for group in _aliases(node) if group[0].dtype == "variant"):
        for value in group:
            same[value] += group
    for handle, dtype, shape in (element for node in nodes for element in _elements(node)):
        pending = [handle]
        while pending:
            if (value := pending.pop()).dtype == "variant":
                value.dtype, value.inferred_shape = dtype, (None, *shape)
                pending += same[value]
    rewriting.apply(model, [list_as_tensor])


def _aliases(node: Node) -> Iterator[tuple[Value, ...]]:
    """Groups of values that stand for one list."""
    inputs = [function.inputs.values() for function in node.functions]
    if node.op in LOOPS:
        yield from zip(node.inputs, node.outputs, node.attrs["body"].outputs.values(), *inputs, strict=True)
    elif node.op in BRANCHES:
        yield from zip(node.inputs[1:], *inputs, strict=True)
        yield from zip(node.outputs, *(function.outputs.values() for function in node.functions), strict=True)
    elif node.op == "TensorListSetItem":
        yield node.inputs[0], node.output


def _elements(node: Node) -> Iterator[tuple[Value, str, Shape]]:
    """A list that this node fills, with the type and shape of what it puts in."""
    if node.op in ("TensorListFromTensor", "TensorListSetItem"):
        source, stacked = (node.inputs[2], False) if node.op == "TensorListSetItem" else (node.inputs[0], True)
        if source.inferred_shape is not None and source.dtype not in ("variant", "string"):
            yield node.output, source.dtype, source.shape[stacked:]
