"""The bound that a table of positions sets on an input's axis, where the source looks up `tf.range(length)`."""

from collections.abc import Iterator
from contextlib import suppress

from coldchain.graph import constants
from coldchain.graph.ir import Graph, Value
from coldchain.sources.tensorflow.binding import Need
from coldchain.tensorflow import from_tensorflow, to_tensorflow

KEEPING = ("Reshape", "ExpandDims", "Squeeze", "BroadcastTo", "Tile", "Cast", "Identity")
TELLTALES = range(61, 1000, 6)  # sizes that a model is unlikely to have of itself


def bounds(graph: Graph) -> list[Need]:
    """TensorFlow does not track which size is which, so each dynamic axis is given a size that can be recognised."""
    if all(counted.size for counted, _ in _lookups(graph)):
        return []
    shapes = {name: value.inferred_shape or () for name, value in graph.inputs.items()}
    axes = [(name, axis) for name, shape in shapes.items() for axis, size in enumerate(shape) if size is None]
    # Inputs such as tokens and their mask only work together at one size.
    for telltales in (dict(zip(axes, TELLTALES, strict=False)), {place: TELLTALES[place[1]] for place in axes}):
        exported = to_tensorflow.export(graph)
        node_defs = {f"{node_def.name}:0": node_def for node_def in exported.graph_def.node}
        for (name, axis), size in telltales.items():
            node_defs[exported.inputs[name]].attr["shape"].shape.dim[axis].size = size
        with suppress(ValueError):
            lookups = list(_lookups(from_tensorflow.read(exported)))
            return [
                Need(constraint=f"size <= {room}", axes={"size": place})
                for counted, room in lookups
                for place, size in telltales.items()
                if size == counted.size
            ]
    return []


def _lookups(graph: Graph) -> Iterator[tuple[Value, int]]:
    """Each range that is looked up, with the rows that its table has from where it starts."""
    for node in graph.nodes():
        if node.op == "GatherV2" and node.inputs[0].fixed_shape and constants.scalar(node.inputs[2]) == 0:
            counted = node.inputs[1]
            while counted.op in KEEPING or (
                counted.op == "StridedSlice" and counted.size == counted.node.inputs[0].size
            ):
                counted = counted.node.inputs[0]
            if counted.op == "Range" and constants.scalar(counted.node.inputs[2]) == 1:
                start = constants.scalar(counted.node.inputs[0])
                if start is not None:
                    yield counted, node.inputs[0].fixed_shape[0] - int(start)
