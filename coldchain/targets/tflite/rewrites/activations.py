"""Groups of plain ops that LiteRT runs faster in another form."""

import math
from functools import lru_cache

from coldchain.graph import constants, ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.ops import rebuilt
from coldchain.graph.rewrites import gates
from coldchain.graph.rewriting import Replacement, used_once
from coldchain.targets.tflite.rewrites import at_run_time, builtin

KERNELS: dict[str, tuple[str, dict[str, bool]]] = {
    "gelu": ("tfl.GELU", {"approximate": False}),
    "tanh_gelu": ("tfl.GELU", {"approximate": True}),
    "hard_swish": ("tfl.HARD_SWISH", {}),
}


@at_run_time("Mul", "RealDiv")
def gated_activation(node: Node) -> Value | None:
    if not (found := gates.recognised(node)):
        return None
    op, options = KERNELS[found[0]]
    return builtin(op, found[1], **options)


@at_run_time("SelectV2")
def leaky_relu(node: Node) -> Value | None:
    """select(x >= 0, x, slope * x) = leaky_relu(x)"""
    condition, x, scaled = node.inputs
    if condition.op not in ("Greater", "GreaterEqual") or scaled.op != "Mul" or x.dtype != "float32":
        return None
    (compared, bound), (multiplied, factor) = condition.node.inputs, scaled.node.inputs
    slope = constants.scalar(factor)
    if not (compared is multiplied is x and constants.scalar(bound) == 0 and x.shape == node.output.shape):
        return None
    return builtin("tfl.LEAKY_RELU", x, alpha=slope) if slope and math.isfinite(slope) else None


@at_run_time("Softmax")
def mask_by_bounds(node: Node) -> Replacement:
    """select(mask, x, c) = max(min(x, select(mask, inf, c)), select(mask, -inf, c)).

    XNNPACK has no select. In this form only the mask, which is smaller, is worked on outside it.
    A NaN in x becomes an infinity, which the softmax turns back into NaN.
    """
    masked = node.inputs[0]
    if masked.op != "SelectV2" or masked.dtype != "float32" or not used_once(masked):
        return None
    mask, *branches = masked.node.inputs
    fills = [branch for branch in branches if branch.size == 1 and constants.scalar(branch) is not None]
    if len(fills) != 1 or (mask.size is not None and mask.size == masked.size):
        return None
    (x,) = (branch for branch in branches if branch not in fills)

    upper, lower = _bounds(mask, x is branches[0], constants.scalar(fills[0]))
    bounded = builtin("tfl.MAXIMUM", builtin("tfl.MINIMUM", x, upper), lower)
    return rebuilt(node, [bounded], op="tfl.SOFTMAX", beta=1.0).outputs if bounded.shape == masked.shape else None


@lru_cache(maxsize=8)  # the layers of a transformer share their mask
def _bounds(mask: Value, kept_where_true: bool, fill: float) -> list[Value]:
    pairs = [(limit, fill) if kept_where_true else (fill, limit) for limit in (math.inf, -math.inf)]
    return [
        ops.emit("tfl.SELECT_V2", [mask, *(ops.const(n, "float32") for n in pair)], "float32", mask.shape)
        for pair in pairs
    ]


REWRITES = [gated_activation, leaky_relu, mask_by_bounds]
