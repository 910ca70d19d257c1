"""From TensorFlow's ops to LiteRT's, whose names start with `tfl.` and whose attributes are the schema's options."""

from collections.abc import Callable
from typing import Any

from coldchain.graph import ops
from coldchain.graph.ir import Node, Value
from coldchain.graph.rewriting import Replacement, Rewrite, sparing_constants


def at_run_time(*names: str) -> Callable[[Callable[[Node], Replacement]], Rewrite]:
    """Declare a rewrite that leaves arithmetic on constants alone, since that is done while writing."""
    return lambda function: sparing_constants([Rewrite(names, function)])[0]


def builtin(op: str, *operands: ops.Operand, **options: Any) -> Value:
    """A broadcasting builtin, exactly as given: no later rewrite guards it or folds it."""
    return ops.elementwise(op, *operands, **options)
