"""Keep LiteRT from overwriting a tensor that is still needed.

A reshape shares its operand's memory, and some kernels write over an operand that has no other reader. The memory
planner counts the readers of that operand and of the first tensor in its memory, but not of those in between.
"""

from collections.abc import Sequence

from coldchain.graph import ops
from coldchain.graph.ir import Graph, Node, Value
from coldchain.targets.tflite import tensors
from coldchain.targets.tflite.builtins import type_code

VIEWS = ("tfl.RESHAPE", "tfl.SQUEEZE", "tfl.EXPAND_DIMS", "tfl.BITCAST")
IN_PLACE = ("tfl.ADD", "tfl.SUB", "tfl.MUL", "tfl.DIV", "tfl.SOFTMAX", "tfl.DYNAMIC_UPDATE_SLICE")


def second_readers(graph: Graph, running: Sequence[Node]) -> list[Node]:
    """An op that nothing reads and that costs nothing, for each view of a shared tensor that would be written over."""
    readers = graph.readers(running)
    shared: set[Value] = set()
    for node in running:
        if node.op in VIEWS and (readers[node.inputs[0]] > 1 or node.inputs[0] in shared):
            shared.add(node.output)
    at_risk = [
        x
        for node in running
        if node.op in IN_PLACE
        for x in node.inputs
        if x in shared and readers[x] == 1 and (x.size == node.output.size or None in (x.size, node.output.size))
    ]
    return list(map(_reader, at_risk))


def _reader(x: Value) -> Node:
    """The GPU delegate has no SHAPE."""
    if x.size is None:
        return ops.emit("tfl.SHAPE", [x], "int32", None, outType=type_code("int32")).node
    view = Node("tfl.RESHAPE", [x, ops.vector([1, x.size])], [(x.dtype, (1, x.size))], name=x.node.name)
    return tensors.encoded(view, tensors.grid_of(x)).node
