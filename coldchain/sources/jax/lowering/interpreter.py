"""Walk a program, and let each step's rule add nodes to the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from coldchain.graph import ops
from coldchain.graph.ir import Graph, Value
from coldchain.sources.jax.lowering import compat, dtypes
from coldchain.sources.jax.lowering.dimensions import Dimensions
from coldchain.sources.jax.lowering.dtypes import Lowered, Refusal
from coldchain.sources.jax.lowering.precomputing import precompute
from coldchain.sources.jax.lowering.program import Slot, Step, flatten

Rule = Callable[..., Any]
"""`rule(site, *operands, **params)` gives a step's result, or a list of its results."""


@dataclass
class Interpreter:
    rule_for: Callable[[Step], Rule]
    dimensions: Dimensions
    refusals: list[tuple[Step, str]] = field(default_factory=list)
    failed: list[Step] = field(default_factory=list)  # where a rule raised what it should not, innermost first
    traces: dict[Any, compat.Jaxpr] = field(default_factory=dict)  # of rules that are written in JAX

    def run(self, jaxpr: compat.Jaxpr, operands: Sequence[Lowered], caller: Step | None = None) -> list[Lowered]:
        program, known = precompute(flatten(jaxpr, caller))
        return program.evaluate(
            operands, self._apply, lambda slot: dtypes.constant(known.get(slot, slot.value), slot.aval.dtype)
        )

    def _apply(self, step: Step, operands: list[Lowered]) -> list[Lowered]:
        site = Site(self, step)
        try:
            if all(0 in dtypes.fixed_shape(slot.aval) for slot in step.results):
                return [site.zeros(slot.aval) for slot in step.results]
            results = self.rule_for(step)(site, *operands, **step.params)
        except (Refusal, jax.errors.InconclusiveDimensionOperation) as error:
            self.refusals.append((step, _reason(error)))
            return [site.stand_in(slot) for slot in step.results]  # go on, to report all refusals at once
        except Exception:
            self.failed.append(step)
            raise
        results = results if isinstance(results, list) else [results]
        _name_new_nodes(results, name_of(step))
        return results


@dataclass
class Site:
    """What a rule knows about the step that it lowers."""

    interpreter: Interpreter
    step: Step

    @property
    def operands(self) -> list[compat.Aval]:
        return [slot.aval for slot in self.step.operands]

    @property
    def result(self) -> compat.Aval:
        return self.step.results[0].aval

    def sizes(self, dimensions: Sequence[compat.Dimension]) -> list[ops.Size]:
        return [self.interpreter.dimensions.size(dimension) for dimension in dimensions]

    def run(self, jaxpr: compat.Jaxpr, operands: Sequence[Lowered]) -> list[Lowered]:
        return self.interpreter.run(jaxpr, operands, self.step)

    def function(self, avals: Sequence[compat.Aval], build: Callable[..., Sequence[Lowered]]) -> Graph:
        """A graph that is called with `captured()` and then the parts of values of these types.

        `build(site, *arguments)` gives its results.
        """
        variables = {name: ops.placeholder("int32", ()) for name in self.interpreter.dimensions.variables}
        arguments = [dtypes.placeholders(aval) for aval in avals]
        results = build(Site(replace(self.interpreter, dimensions=Dimensions(variables)), self.step), *arguments)
        return Graph(_numbered("input", [*variables.values(), *arguments]), _numbered("output", results))

    def captured(self) -> list[Value]:
        """The dimension variables, which every function needs."""
        return list(self.interpreter.dimensions.variables.values())

    def zeros(self, aval: compat.Aval) -> Lowered:
        seed = [0 if size == 0 else 1 for size in dtypes.fixed_shape(aval)]
        if 0 in seed and None not in dtypes.fixed_shape(aval):
            seed = aval.shape
        parts = [ops.const(np.zeros(seed, dtypes.held_as(dtype))) for dtype in dtypes.part_dtypes(aval.dtype)]
        return dtypes.joined([ops.broadcast_to(part, self.sizes(aval.shape)) for part in parts])

    def stand_in(self, slot: Slot) -> Lowered:
        try:
            return dtypes.placeholders(slot.aval)
        except Refusal:
            return ops.placeholder("float32", dtypes.fixed_shape(slot.aval))


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    return f"it needs a fixed size where one is dynamic ({str(error).splitlines()[0].rstrip('.')})"


def name_of(step: Step) -> str:
    """Its layer or function, then its primitive. Not its line, or a new comment would make a new release."""
    *_, outermost = step.callers()
    place = step.scope or str(outermost.params.get("name", outermost.name))
    primitive = next((each.name for each in step.callers() if each.name != "coldchain_op"), step.name)
    return place if place == primitive else f"{place}/{primitive}"


def _numbered(prefix: str, items: Sequence[Lowered]) -> dict[str, Value]:
    values = (part for item in items for part in dtypes.parts(item))
    return {f"{prefix}_{index}": value for index, value in enumerate(values)}


def _name_new_nodes(results: list[Lowered], name: str) -> None:
    pending = [part.node for result in results for part in dtypes.parts(result)]
    while pending:
        node = pending.pop()
        if not node.name and node.op != "Placeholder":
            node.name = name
            pending.extend(operand.node for operand in node.inputs)
