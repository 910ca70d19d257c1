"""Lower a whole traced function, or say all that stands in the way."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from coldchain.core.errors import ColdchainError, UnsupportedError
from coldchain.graph import ops
from coldchain.graph.ir import Value
from coldchain.sources.jax.lowering import compat, dtypes, precision
from coldchain.sources.jax.lowering.dimensions import Dimensions
from coldchain.sources.jax.lowering.dtypes import Kind, Refusal
from coldchain.sources.jax.lowering.interpreter import Interpreter, name_of
from coldchain.sources.jax.lowering.precomputing import remainder
from coldchain.sources.jax.lowering.program import Step, flatten
from coldchain.sources.jax.lowering.rules.table import rule_for

LINES_SHOWN = 3
LOWERING = Path(__file__).parent
NOT_AT_THE_EDGES = {
    Kind.COMPLEX: "is complex, which the formats cannot hold. Pass its real and imaginary parts.",
    Kind.KEY: "is a random key. Pass its words, with jax.random.key_data and jax.random.wrap_key_data.",
}


@lru_cache(maxsize=1)  # a session asks before it reads the weights, and `lower` asks again
def check(jaxpr: compat.Jaxpr) -> None:
    """Refuse every primitive that has no rule, and every type that has no place in a graph."""
    _raise_if_any(_refusals(jaxpr, None))
    for role, avals in (("An input or weight", jaxpr.in_avals), ("An output", jaxpr.out_avals)):
        for aval in avals:
            try:
                problem = NOT_AT_THE_EDGES.get(dtypes.kind_of(aval.dtype))
            except Refusal as refusal:
                problem = f"cannot be converted: {refusal}."
            if problem:
                raise UnsupportedError(f"{role} of the model, {aval.str_short()}, {problem}")


def lower(jaxpr: compat.Jaxpr, arguments: Sequence[Value]) -> list[Value]:
    """The outputs in their declared types, but for 16-bit floats, which leave as float32."""
    check(jaxpr)
    avals = jaxpr.in_avals
    interpreter = Interpreter(rule_for, Dimensions.read_from(arguments, avals))
    operands = [ops.cast(value, dtypes.held_as(aval.dtype)) for value, aval in zip(arguments, avals, strict=True)]
    try:
        results = interpreter.run(precision.widened(jaxpr), operands)
    except Refusal as refusal:  # of a constant, which belongs to no step
        raise UnsupportedError(f"The model cannot be converted: {refusal}.") from None
    except (AssertionError, TypeError, ValueError, LookupError) as error:
        if not interpreter.failed:
            raise
        raise ColdchainError(
            f"Converting {_named(interpreter.failed[0])} failed ({type(error).__name__}: {error}). This is a fault in "
            "coldchain or JAX. Fixed sizes in `inputs`, or another way to write that line, may avoid it."
        ) from error
    _raise_if_any(interpreter.refusals)
    return [_as_declared(value, str(aval.dtype)) for value, aval in zip(results, jaxpr.out_avals, strict=True)]


def lines(jaxprs: Sequence[compat.Jaxpr], names: Sequence[str]) -> dict[str, str]:
    """Where the steps behind these nodes' names were written. A step within one of our rules has only its layer."""
    steps = [step for jaxpr in jaxprs for step in flatten(jaxpr).all_steps()]
    found = {}
    for name in names:
        layer = name.rpartition("/")[0]
        own = [step for step in steps if name_of(step) == name]
        own = own or [step for step in steps if layer and layer in (name_of(step), name_of(step).rpartition("/")[0])]
        if places := list(dict.fromkeys(filter(None, (_named(step).partition(" at ")[2] for step in own)))):
            found[name] = " or ".join(places[:LINES_SHOWN])
    return found


def _as_declared(value: Value, dtype: str) -> Value:
    return ops.cast(value, dtype) if dtype in dtypes.HELD_AS and dtype not in dtypes.NARROW_FLOATS else value


def _refusals(jaxpr: compat.Jaxpr, caller: Step | None) -> list[tuple[Step, str]]:
    found = []
    for step in remainder(flatten(jaxpr, caller))[0].steps:
        try:
            rule_for(step)
        except Refusal as refusal:
            found.append((step, str(refusal)))
        else:
            found += [refusal for inner in step.jaxprs() for refusal in _refusals(inner, step)]
    return found


def _raise_if_any(refusals: list[tuple[Step, str]]) -> None:
    if refusals:
        lines = dict.fromkeys(f"  {_named(step)}: {reason}." for step, reason in refusals)
        raise UnsupportedError("\n".join(["The model uses what cannot be converted:", *lines]))


def _named(step: Step) -> str:
    """The primitive and the line to blame: the user's own line, if there is one, before a library's."""
    for outer in step.callers():
        if outer.caller and _lies_in(LOWERING, outer.frames()[:1]):  # part of a rule that is written in JAX
            return _named(outer.caller)
        if outer.frames():
            break
    frames = [
        frame for outer in step.callers() for frame in outer.frames() if not _lies_in(LOWERING.parents[2], [frame])
    ]
    frames.sort(key=lambda frame: "site-packages" in frame.file_name)
    return f"{step.name} at {frames[0].file_name}:{frames[0].start_line}" if frames else step.name


def _lies_in(folder: Path, frames: list[Any]) -> bool:
    return any(folder in Path(frame.file_name).parents for frame in frames)
