"""A float model with a dial on every layer, which adds as much noise as rounding that layer would.

One file then tells what each layer does to the outputs, at the price of a call.
"""

import math
from collections.abc import Mapping, Sequence

from coldchain.graph import ops
from coldchain.graph.ir import Graph, Model, Value
from coldchain.quantization.weights import Operators, Weight

DIALS = "coldchain_noise"
FINENESS = 301.7  # steps in a tensor's typical number: what is left over from such a grid is as good as random
LONG_ROW = 32
APPLYING = ("layer", "product", "gather", "gather_nd")


def noised(model: Model, weights: Mapping[Value, Weight], operators: Operators, names: Sequence[str]) -> Model:
    """Each entry point gets one more input: the relative noise in each of the named layers. Changes the model."""
    dial_of = {name: at for at, name in enumerate(names)}
    dialled = {value: dial_of[weight.name] for value, weight in weights.items() if weight.name in dial_of}
    entries = {}
    for entry, graph in model.entries.items():
        dials = ops.placeholder("float32", (len(names),), DIALS)
        noisy: dict[Value, Value] = {}
        for node in graph.nodes():
            turned = [dialled[x] for x in node.inputs if x in dialled and node.op in operators]
            node.inputs = [noisy.get(x, x) for x in node.inputs]
            if turned and operators[node.op].kind in APPLYING and node.output.inferred_shape:
                noisy[node.output] = _disturbed(node.output, dials, turned[0])
            elif turned:  # a weight that is added in, or handed to a loop
                node.inputs = [_disturbed(x, dials, dialled[x]) if x in dialled else x for x in node.inputs]
        outputs = {name: noisy.get(value, value) for name, value in graph.outputs.items()}
        entries[entry] = Graph(graph.inputs | {DIALS: dials}, outputs, graph.effects)
    return Model(entries, model.initializer, model.assets)


def _disturbed(x: Value, dials: Value, at: int) -> Value:
    """Zeros stay zero, as they do behind a ReLU. Each long row has noise by its own size, or an attention sink's
    would set that of all the others."""
    squares = ops.mul(x, x)
    if (x.shape[-1] or 0) >= LONG_ROW and x.rank <= 4:
        power = ops.reduce("Mean", squares, [x.rank - 1], keep_dims=True)
    else:
        power = ops.reduce("Mean", ops.emit("Reshape", [squares, ops.vector([-1])], "float32", (x.size,)), [0])
    size = ops.elementwise("Sqrt", ops.add(power, 1e-30))
    steps = ops.mul(x, ops.div(FINENESS, size))
    noise = ops.sub(steps, ops.elementwise("Round", steps))
    return ops.add(x, ops.mul(noise, ops.mul(ops.slice_(dials, [at], [1]), ops.mul(size, math.sqrt(12)))))
