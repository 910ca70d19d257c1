"""The grids that a quantization-aware model was trained on, which then stand in for calibrated ones."""

import numpy as np

from coldchain.graph import constants, fake_quantizing, ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.store.arrays import Array
from coldchain.targets.tflite.rewrites import at_run_time
from coldchain.targets.tflite.tensors import Grid

OP = "tfl.FAKE_QUANT"
STEPS = 255
TOP = 127
KEEPING = ("tfl.RESHAPE", "tfl.SQUEEZE", "tfl.EXPAND_DIMS", "tfl.TRANSPOSE", "tfl.MAX_POOL_2D", "tfl.CONCATENATION")


@at_run_time(*fake_quantizing.OPS)
def keep_range(node: Node) -> Value | None:
    """One 8-bit range stays one op. LiteRT's has no narrow range, which is a full one without its lowest level."""
    x, *ends = node.inputs
    if node.attrs.get("num_bits", 8) != 8 or not all(constants.is_constant(end) and end.size == 1 for end in ends):
        return None
    levels = fake_quantizing.Levels.of(node, *(constants.evaluate(end).reshape(()) for end in ends))
    if levels.first == levels.last:
        return None
    if node.attrs.get("narrow_range"):
        x = ops.elementwise("Maximum", x, levels.low)
    low = (levels.last - STEPS) * levels.step
    return ops.emit(OP, [x], x.dtype, x.inferred_shape, min=float(low), max=float(levels.high), numBits=8)


def grid(node: Node) -> Grid:
    step = (node.attrs["max"] - node.attrs["min"]) / STEPS
    return Grid(np.array([step], np.float32), round(-node.attrs["min"] / step) - TOP - 1)


def grids(graph: Graph) -> dict[Value, Grid]:
    """For what each range gives, and for what only it reads: rounding that to the range is all that is left to do."""
    nodes = graph.nodes()
    uses = graph.readers(nodes)
    found: dict[Value, Grid] = {}
    shared: dict[tuple[float, float], Grid] = {}
    for node in reversed(nodes):
        if node.op == OP:
            found[node.output] = shared.setdefault((node.attrs["min"], node.attrs["max"]), grid(node))
        if node.op in (OP, *KEEPING) and node.output in found:
            found |= {x: found[node.output] for x in node.inputs if x.dtype == "float32" and uses[x] == 1}
    return found


def weight_scales(weight: Value, axis: int) -> Array:
    """For each channel, the step of the symmetric 8-bit grid that its numbers lie on; 0 if there is none.

    It is read off the numbers, since constant folding may have applied the trained range long before.
    """
    channels = np.moveaxis(constants.evaluate(weight), axis, 0).reshape(weight.shape[axis] or 0, -1)
    if common := _step(channels):
        return np.full(len(channels), common, np.float32)
    return np.array([_step(channel) for channel in channels], np.float32)


def _step(numbers: Array) -> float:
    sizes = np.unique(np.append(np.abs(numbers), 0)).astype(np.float64)
    if len(sizes) < 2 or (count := round(sizes[-1] / np.diff(sizes).min())) > TOP:
        return 0.0
    codes = sizes * count / sizes[-1]
    return float(sizes[-1] / count) if np.allclose(codes, np.rint(codes), rtol=0, atol=1e-3) else 0.0
