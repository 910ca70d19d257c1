"""TensorFlow has every op. What is left is its limits on rank, its fusions, and keeping its optimizer honest.

Grappler runs again in whichever process loads the model, and a SavedModel cannot turn it off.
"""

from coldchain.graph import constants, ops, rewriting, shapes
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.rewrites.ranks import LOWERERS, limit_ranks
from coldchain.graph.rewriting import Rewrite, either_order, rewrite
from coldchain.graph.table import BROADCASTING, Trait, having
from coldchain.quantization.weights import tied_tables

# TensorFlow's CPU kernels are compiled for these ranks.
HIGHEST_RANKS = {**dict.fromkeys(LOWERERS, 8), **dict.fromkeys((*BROADCASTING, "BroadcastTo"), 5), "Pad": 6, "PadV2": 6}
HIGHEST_RANKS |= {"MirrorPad": 5, "ArgMax": 7, "ArgMin": 7, "BatchMatMulV2": 5}
HIGHEST_RANKS |= {"Softmax": 5}  # oneDNN's, which TensorFlow takes on processors with AVX-512
ORDERINGS, PARTIAL = having(Trait.ORDERING), having(Trait.PARTIAL)


def legalize(model: Model) -> None:
    rewriting.apply(model, [*limit_ranks(HIGHEST_RANKS), share_tied_tables(model), depthwise_as_groups, flat_bias])
    rewriting.apply(model, [use_bias_add, shield_arg_extremum, shield_extremum, shield_negated_ordering])
    rewriting.once(model, [spread_nans(model)])
    for graph in model.entries.values():
        if graph.effects:  # a signature runs only what its outputs need
            graph.outputs = {name: _after(graph.effects, value) for name, value in graph.outputs.items()}


def share_tied_tables(model: Model) -> Rewrite:
    table_of = tied_tables(model)

    @rewrite("MatMul")
    def transposed_by_the_product(node: Node) -> Value | None:
        """So that an embedding table that also gives the logits is stored once."""
        x, table = node.inputs[0], table_of(node.inputs[1])
        return table and ops.matmul(x, table, node.attrs.get("transpose_a", False), not node.attrs.get("transpose_b"))

    return transposed_by_the_product


def spread_nans(model: Model) -> Rewrite:
    summed: set[Node] = set()  # as attention's weights are, which spreads a NaN at no cost
    for graph in model.graphs():
        readers = graph.readers(nodes := graph.nodes())
        for node in nodes:
            if node.op in ("MatMul", "BatchMatMulV2") and not shapes.flips(node.attrs)[0]:
                rows = node.inputs[0]
                while readers[rows] == 1 and _keeps_rows(rows):
                    rows = rows.node.inputs[0]
                summed |= {rows.node} if readers[rows] == 1 else set()

    @rewrite("Softmax")
    def over_the_row(node: Node) -> Value | None:
        """y + (sum(y) - sum(y)). oneDNN answers a NaN with a NaN in that place alone, and zeros beside it."""
        if node in summed:
            return None
        y = ops.rebuilt(node, node.inputs).output
        total = ops.reduce("Sum", y, [-1], keep_dims=True)
        return ops.add(y, ops.sub(total, total))

    return over_the_row


def _keeps_rows(x: Value) -> bool:
    before = x.node.inputs[0].inferred_shape if x.op == "Reshape" else None
    return bool(before and x.inferred_shape and before[-1] is not None and before[-1] == x.inferred_shape[-1])


def _after(effects: list[Node], value: Value) -> Value:
    result = ops.emit("Identity", [value], value.dtype, value.inferred_shape)
    result.node.after = list(effects)
    return result


@rewrite("DepthwiseConv2dNative")
def depthwise_as_groups(node: Node) -> Value | None:
    """TensorFlow's depthwise kernel takes only equal strides. A convolution with a group for each channel takes any."""
    x, kernel = node.inputs
    if len(set(node.attrs["strides"][1:3])) == 1 or kernel.fixed_shape is None:
        return None
    return ops.rebuilt(node, [x, ops.reshape(kernel, [*kernel.fixed_shape[:2], 1, -1])], op="Conv2D").output


@rewrite("AddV2")
def flat_bias(node: Node) -> Value | None:
    """With oneDNN, TensorFlow fuses a layer with an addend of shape [1, n], for a kernel that may refuse that shape."""
    for x, bias in either_order(node):
        is_row = 1 < bias.rank <= x.rank and bias.size is not None and bias.size == bias.shape[-1]
        if x.op in ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul") and is_row and bias.shape != x.shape:
            return ops.add(x, ops.reshape(bias, [-1]))
    return None


@rewrite("AddV2")
def use_bias_add(node: Node) -> Value | None:
    """conv(x) + b = BiasAdd(conv(x), b), which TensorFlow fuses with the convolution and the activation."""
    x, bias = node.inputs
    if x.op not in ("Conv2D", "DepthwiseConv2dNative", "MatMul") or x.dtype != "float32":
        return None
    grouped = x.op == "Conv2D" and x.node.inputs[0].shape[-1] != x.node.inputs[1].shape[2]  # no fused kernel
    if grouped or not constants.is_constant(bias) or bias.shape != x.shape[-1:]:
        return None
    return ops.emit("BiasAdd", [x, bias], x.dtype, x.shape)


@rewrite("ArgMax", "ArgMin")
def shield_arg_extremum(node: Node) -> Value | None:
    """argmax(f(x)) is not argmax(x) where a monotonic f, such as ReLU or tanh, makes values tie."""
    return None if node.inputs[0].op in ("PlaceholderWithDefault", "Placeholder") else _shielded(node)


@rewrite("Max", "Min", "MaxPool", "MaxPool3D")
def shield_extremum(node: Node) -> Value | None:
    """max(sqrt(x)) is not sqrt(max(x)) where some x is negative."""
    return _shielded(node) if node.inputs[0].op in PARTIAL else None


@rewrite("LogicalNot")
def shield_negated_ordering(node: Node) -> Value | None:
    """not (a < b) is not a >= b where either is NaN."""
    return _shielded(node) if node.inputs[0].op in ORDERINGS else None


def _shielded(node: Node) -> Value:
    """The node behind an op that copies nothing and that Grappler does not look through."""
    first, *others = node.inputs
    shield = ops.emit("PlaceholderWithDefault", [first], first.dtype, first.inferred_shape)
    return ops.emit(node.op, [shield, *others], node.output.dtype, node.output.inferred_shape, **node.attrs)
