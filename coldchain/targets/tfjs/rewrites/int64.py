"""TF.js holds an int64 as its low 32 bits. That is right where the rest do not matter, or provably hold nothing.

Sums of numbers that fit are checked at run time. Inputs, constants and products that may not fit are refused.
"""

from coldchain.graph import bounds, checks, constants, ops
from coldchain.graph.bounds import MOVING, Bounds
from coldchain.graph.ir import Graph, Model, Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewriting import either_order, rewrite

INT32 = bounds.of_type("int32")
LARGEST_CHECKED = 2**42  # a product that can pass this is a hash or a key, and is meant to leave 32 bits

# The operands that these ops add or multiply. The low bits of a result follow from the low bits of those.
SUMS = {
    **dict.fromkeys(("AddV2", "Sub", "Neg"), slice(None)),
    **dict.fromkeys(("Sum", "Cumsum", "UnsortedSegmentSum"), slice(1)),
    **dict.fromkeys(("TensorScatterAdd", "TensorScatterSub"), slice(None, None, 2)),
    "ScatterNd": slice(1, 2),
}
PRODUCTS = {
    **dict.fromkeys(("Mul", "Square", "SquaredDifference", "MatMul", "BatchMatMulV2"), slice(None)),
    **dict.fromkeys(("Prod", "UnsortedSegmentProd"), slice(1)),
}
MODULAR = SUMS | PRODUCTS | dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert"), slice(None))
CHECKED = SUMS | PRODUCTS | dict.fromkeys(("Abs", "Mean"), slice(1)) | {"FloorDiv": slice(None)}
UNCHECKED = ("Bitcast", "Cast", "LeftShift", "Pow", "StringToNumber")

# TensorFlow rejects an index that is out of range, so those that it takes fit.
INDICES = {"GatherV2": 1, "GatherNd": 1}
READS_NO_NUMBERS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


@rewrite("OneHot", "DenseBincount", "RaggedBincount")
def saturate_indices(node: Node) -> Value | None:
    """To these ops, all numbers past their last bin are alike. Keras drops masked words by making them huge."""
    operands, at = list(node.inputs), int(node.op == "RaggedBincount")
    operands[at] = _saturated(operands[at])
    return None if operands == node.inputs else ops.rebuilt(node, operands).output


@rewrite("Equal", "NotEqual")
def saturate_compared(node: Node) -> Value | None:
    """Nor does it matter by how much a number differs from a small one."""
    for x, other in either_order(node):
        small = constants.scalar(other) if x.dtype == "int64" else None
        if small is not None and abs(small) < INT32.high and (saturated := _saturated(x, casts=False)) is not x:
            return ops.rebuilt(node, [saturated, other]).output
    return None


def _saturated(x: Value, casts: bool = True) -> Value:
    if x.dtype != "int64":
        return x
    if x.op == "Const" and (array := constants.evaluate(x)).max(initial=0) > INT32.high:
        return ops.const(array.clip(max=INT32.high))
    if casts and x.op == "Cast" and "float" in (number := x.node.inputs[0]).dtype:
        inside = ops.elementwise("Minimum", ops.elementwise("Maximum", number, -1), bounds.LARGEST_SIZE)
        return ops.cast(ops.cast(inside, "int32"), "int64")
    moved = x.node.inputs[MOVING[x.op]] if x.op in ("Reshape", "SelectV2") else []
    operands = [_saturated(each, casts) if each in moved else each for each in x.node.inputs]
    return x if operands == x.node.inputs else ops.rebuilt(x.node, operands).output


def confine(model: Model) -> dict[str, str]:
    """Adds the run-time checks. Returns what can be neither proved nor checked, each with the name of its node."""
    objections: dict[str, str] = {}
    for root in model.roots():
        for graph in list(root.graphs()):
            if any(value.dtype == "int64" for node in graph.nodes() for value in node.outputs):
                objections |= _confine(graph, is_entry=graph is root)
    return objections


def _confine(graph: Graph, is_entry: bool) -> dict[str, str]:
    def unknown(value: Value) -> Bounds:
        """Any other op, and any loop or branch, is only given numbers that fit, and makes none larger."""
        grows = value.op in (*CHECKED, *UNCHECKED) or (is_entry and value.op == "Placeholder")
        return INT32 if value.dtype == "int64" and not grows else bounds.of_type(value.dtype)

    found, objections = bounds.Analysis(graph, unknown), {}
    whole = set(graph.outputs.values())  # those whose high bits are read
    for node in reversed(graph.nodes()):
        doubtful = any(x in whole and x.dtype == "int64" and not found[x].within(INT32) for x in node.outputs)
        if doubtful and (objection := _objection(node, graph, found)):
            objections[objection] = "" if node.op == "Placeholder" else node.name
            continue
        if doubtful and node.op in CHECKED:
            graph.effects.append(_overflow_check(node))
        whole.update(_read_whole(node, found, doubtful))
    return objections


def _read_whole(node: Node, found: bounds.Analysis, doubtful: bool) -> list[Value]:
    if node.op in READS_NO_NUMBERS or (node.outputs and constants.is_constant(node.output)):
        return []
    if node.op == "Cast" and node.output.dtype.startswith(("int", "uint")):
        return []
    if all(x.dtype != "int64" for x in node.inputs):
        return []
    numbers = node.inputs[MOVING.get(node.op) or MODULAR.get(node.op) or slice(0)]
    others = [x for at, x in enumerate(node.inputs) if x not in numbers and at != INDICES.get(node.op)]
    return others + ((found.moved(node) if node.op in MOVING else numbers) if doubtful else [])


def _objection(node: Node, graph: Graph, found: bounds.Analysis) -> str | None:
    if node.op == "Placeholder":
        name = next(name for name, value in graph.inputs.items() if value is node.output)
        return f"int64 as input {name!r}: if its values fit 32 bits, give it `dtype: int32` under `inputs`"
    if constants.is_constant(node.output):
        return "an int64 constant beyond 32 bits: use smaller numbers, or int32"
    if node.op == "StringToHashBucketFast":
        return "a hash with more than 2^31 buckets: use fewer"
    if node.op == "Prod" and len(node.inputs[0].inferred_shape or ()) == 1:
        return None  # the size of a sparse tensor
    if node.op in UNCHECKED or (node.op in PRODUCTS and _largest_product(node, found) > LARGEST_CHECKED):
        return f"{node.op} to an int64 that may not fit 32 bits: compute it in int32, or clip what goes into it"
    return None


def _largest_product(node: Node, found: bounds.Analysis) -> float:
    first, last = (found[node.inputs[at]].clipped(INT32).magnitude for at in (0, -1))
    return first * (first if node.op.endswith("Prod") else last)


def _overflow_check(node: Node) -> Node:
    """The same op in float32 is roughly right, and a result that has wrapped is 2^32 or more away from it."""
    numbers = range(len(node.inputs))[CHECKED[node.op]]
    rough = rebuilt(node, [ops.cast(x, "float32") if at in numbers else x for at, x in enumerate(node.inputs)]).output
    rough.dtype = "float32"
    gap = ops.emit("Sub", [rough, ops.cast(node.output, "float32")], "float32", rough.inferred_shape)
    flat = ops.emit("Reshape", [gap, ops.vector([-1])], "float32", (gap.size,))
    fits = ops.reduce("All", ops.elementwise("Less", ops.elementwise("Abs", flat), 2.0**31), [0])
    message = f"An int64 in {node.name or node.op} has passed 32 bits, which is all that TF.js has."
    return checks.require(fits, message)
