"""wasm broadcasts with vector code in Add, Sub, Mul and Div, and a hundred times slower in Tile and all other ops.
So floats and masks are spread by multiplying them with ones."""

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Shape, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import rewrite
from coldchain.targets.tfjs.rewrites.guards import raw

WORTH_SPREADING = 512  # elements; below this, the extra ops cost more than they save
SLOW = ("Maximum", "Minimum", "Pow", "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")


@rewrite("SelectV2")
def select_booleans(node: Node) -> Value | None:
    """wasm's Select moves four bytes for each boolean, past the end of its result."""
    if node.output.dtype != "bool":
        return None
    condition, if_true, if_false = node.inputs
    otherwise = ops.elementwise("LogicalAnd", ops.elementwise("LogicalNot", condition), if_false)
    return ops.elementwise("LogicalOr", ops.elementwise("LogicalAnd", condition, if_true), otherwise)


@rewrite("BroadcastTo")
def broadcast_by_multiplying(node: Node) -> Value | None:
    x, shape = node.inputs
    return _spread(x, shape, node.output.shape) if _is_large(node.output) else None


@rewrite("SelectV2", *SLOW)
def spread_operands(node: Node) -> Value | None:
    result = node.output
    whole = [operand for operand in node.inputs if operand.shape == result.shape]
    if not _is_large(result) or not (whole or result.fixed_shape):
        return None
    # TF.js runs a Fill of fixed size before everything else, and holds its memory from then on.
    sizes = ops.emit("Shape", whole[:1], "int32", (result.rank,)) if whole else ops.vector(result.fixed_shape or ())

    def is_fast(x: Value) -> bool:
        """Select tiles every operand. The others repeat one that matches the last axes at full speed."""
        return x.shape == (result.shape if node.op == "SelectV2" else result.shape[result.rank - x.rank :])

    spread = [x if is_fast(x) else _spread(x, sizes, result.shape) or x for x in node.inputs]
    return None if spread == node.inputs else rebuilt(node, spread).output


def _is_large(value: Value) -> bool:
    return value.size is None or value.size >= WORTH_SPREADING


def _spread(x: Value, sizes: Value, shape: Shape) -> Value | None:
    if x.size == 1 and (number := constants.literal(x)) is not None and x.dtype != "string":
        return ops.emit("Fill", [sizes, ops.const(number.reshape(()))], x.dtype, shape)
    if x.dtype not in ("float32", "bool"):
        return None
    ones = ops.emit("Fill", [sizes, ops.const(1, "float32")], "float32", shape)
    product = ops.emit("Mul", [ops.cast(x, "float32"), ones], "float32", shape)
    return product if x.dtype == "float32" else raw(ops.cast(product, "bool"))


REWRITES = [select_booleans]
FOR_SPEED = [broadcast_by_multiplying, spread_operands]
