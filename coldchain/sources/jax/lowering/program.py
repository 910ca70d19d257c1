"""A jaxpr as one flat list of steps: calls are inlined, and dead code is gone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend import core

from coldchain.sources.jax.lowering import compat, idioms, stablehlo

Call = Callable[[Mapping[str, Any], list["Slot"]], tuple[Any, list["Slot"]]]

CONTROL_FLOW = ("cond", "scan", "while")


@dataclass(eq=False, slots=True)
class Slot:
    """A variable, or a constant with its value."""

    aval: compat.Aval
    value: Any = None


@dataclass(eq=False, slots=True)
class Step:
    name: str  # of the primitive
    equation: Any
    operands: list[Slot]
    results: list[Slot]
    caller: "Step | None"
    scope: str  # the layer, from JAX's name stack

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params  # type: ignore[no-any-return]

    def jaxprs(self) -> Iterator[compat.Jaxpr]:
        for param in self.params.values():
            items = param if isinstance(param, tuple) else (param,)
            yield from (compat.closed(item) for item in items if compat.is_jaxpr(item))

    def callers(self) -> Iterator["Step"]:
        """This step and those that it lies within, innermost first."""
        yield self
        if self.caller:
            yield from self.caller.callers()

    def frames(self) -> list[Any]:
        """The Python frames outside JAX that made this step, innermost first. They end at the enclosing `jit`."""
        return list(compat.user_frames(self.equation.source_info.traceback))

    def bind(self, operands: Sequence[Any], **changes: Any) -> list[Any]:
        """Evaluate in JAX. A trace of this keeps the step's source line and layer."""
        primitive = self.equation.primitive
        source = next((step for step in self.callers() if step.frames()), self).equation.source_info
        with compat.user_context(source.traceback), self.equation.ctx.manager, jax.named_scope(self.scope):
            results = primitive.bind(*operands, **(self.params | changes))
        return list(results) if primitive.multiple_results else [results]


@dataclass(eq=False)
class FlatJaxpr:
    inputs: list[Slot]
    steps: list[Step]
    outputs: list[Slot]

    def evaluate(
        self, inputs: Sequence[Any], apply: Callable[[Step, list[Any]], Sequence[Any]], constant: Callable[[Slot], Any]
    ) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))

        def read(slot: Slot) -> Any:
            if slot not in values:
                values[slot] = constant(slot)
            return values[slot]

        for step in self.steps:
            values.update(zip(step.results, apply(step, [read(slot) for slot in step.operands]), strict=True))
        return [read(slot) for slot in self.outputs]

    def all_steps(self) -> Iterator[Step]:
        """Also those inside loops, branches and reducers."""
        for step in self.steps:
            yield step
            for jaxpr in step.jaxprs():
                yield from flatten(jaxpr, step).all_steps()


_flattened: WeakKeyDictionary[compat.Jaxpr, FlatJaxpr] = WeakKeyDictionary()


def flatten(jaxpr: compat.Jaxpr, caller: Step | None = None) -> FlatJaxpr:
    """Only to be read, since the many checks of one program share the result."""
    if caller:
        return _flatten(jaxpr, caller)
    if jaxpr not in _flattened:
        _flattened[jaxpr] = _flatten(jaxpr)
    return _flattened[jaxpr]


def _flatten(jaxpr: compat.Jaxpr, caller: Step | None = None) -> FlatJaxpr:
    inputs = [Slot(aval) for aval in compat.closed(jaxpr).in_avals]
    steps: list[Step] = []
    outputs = _inline(jaxpr, inputs, caller, steps)
    return FlatJaxpr(inputs, needed(steps, outputs), outputs)


def needed(steps: list[Step], outputs: Sequence[Slot]) -> list[Step]:
    """What the outputs depend on. Effects such as `jax.debug.print` change no answer, and go too."""
    live, kept = set(outputs), []
    for step in reversed(steps):
        used = [slot in live for slot in step.results]
        if any(used):
            kept.append(_narrowed(step, used) if step.name in CONTROL_FLOW and not all(used) else step)
            live.update(kept[-1].operands)
    return kept[::-1]


def _calls(param: str) -> Call:
    return lambda params, operands: (params[param], operands)


def _solver(params: Mapping[str, Any], operands: list[Slot]) -> tuple[Any, list[Slot]]:
    """The operands are the constants of four functions, then the right-hand side. Only `solve` runs."""
    counts = params["const_lengths"]
    start = counts.matvec + counts.vecmat
    return params["jaxprs"].solve, operands[start : start + counts.solve] + operands[sum(counts) :]


def _cpu_branch(params: Mapping[str, Any], operands: list[Slot]) -> tuple[Any, list[Slot]]:
    """Of `lax.platform_dependent`, whose default branch comes last."""
    serves_cpu = [platforms is None or "cpu" in platforms for platforms in params["branches_platforms"]]
    return params["branches"][serves_cpu.index(True) if any(serves_cpu) else 0], operands[1:]


def _export(params: Mapping[str, Any], operands: list[Slot]) -> tuple[Any, list[Slot]]:
    exported = params["exported"]
    kept = [operands[at] for at in exported.module_kept_var_idx]
    return stablehlo.of_export(exported, [slot.aval for slot in operands]), kept


CALLS: dict[str, Call] = {
    **dict.fromkeys(("jit", "remat2", "composite"), _calls("jaxpr")),
    **dict.fromkeys(("call", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"), _calls("call_jaxpr")),
    **dict.fromkeys(("custom_vmap_call", "custom_partitioning"), _calls("call")),
    "call_exported": _export,
    "linear_call": _calls("callee"),
    "remat_opt": _calls("fwd_jaxpr"),
    "custom_linear_solve": _solver,
}


def _inline(jaxpr: compat.Jaxpr, inputs: list[Slot], caller: Step | None, steps: list[Step]) -> list[Slot]:
    jaxpr = compat.in_plain_primitives(compat.closed(jaxpr))
    body = jaxpr.jaxpr
    slots = dict(zip(body.invars, inputs, strict=True))
    slots |= {var: Slot(var.aval, value) for var, value in zip(body.constvars, jaxpr.consts, strict=True)}

    def read(atoms: Sequence[Any]) -> list[Slot]:
        return [Slot(atom.aval, atom.val) if isinstance(atom, core.Literal) else slots[atom] for atom in atoms]

    for equation in body.eqns:
        name = idioms.recognized(equation) or equation.primitive.name
        scope = "/".join(filter(None, (caller.scope if caller else "", str(equation.source_info.name_stack))))
        step = Step(name, equation, read(equation.invars), [], caller, scope)
        if call := _cpu_branch if step.params.get("branches_platforms") else CALLS.get(name):
            callee, operands = call(step.params, step.operands)
            step.results = _inline(callee, operands, step, steps)
        else:
            step.results = [Slot(var.aval) for var in equation.outvars]
            steps.append(step)
        slots.update(zip(equation.outvars, step.results, strict=True))
    return read(body.outvars)


def _narrowed(step: Step, used: list[bool]) -> Step:
    equation = compat.narrowed(step.equation, used)
    atoms = [*step.equation.invars, *step.equation.outvars]
    slots = dict(zip(map(id, atoms), [*step.operands, *step.results], strict=True))
    operands = [slots[id(atom)] for atom in equation.invars]
    results = [slots.get(id(var)) or Slot(var.aval) for var in equation.outvars]
    return replace(step, equation=equation, operands=operands, results=results)
