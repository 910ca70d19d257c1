"""Run a program of many equal layers by compiling one of them, since XLA's time grows faster than a program's length.

The converted model is judged by these answers, so this does not read the program with the lowering's `flatten`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, pairwise
from statistics import fmean
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from coldchain.sources.jax.lowering import compat

LEAST_STEPS = 1500  # a shorter program compiles about as fast whole
LEAST_GAIN = 5  # XLA fuses nothing across a cut, so cuts must spare most of the compiling
STEPS_PER_COMPILE = 20  # what a piece costs by being one
MOST_TRIES = 3
CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@dataclass(eq=False, slots=True)
class _Value:
    aval: Any
    constant: Any = None


@dataclass(eq=False, slots=True)
class _Step:
    primitive: Any
    params: dict[str, Any]
    settings: Any
    operands: list[_Value]
    results: list[_Value]

    def kind(self) -> Hashable:
        """Params are compared as JAX's own caches do it."""
        types = [value.aval for value in (*self.operands, *self.results)]
        return self.primitive, self.settings, *self.params.items(), *types


class _Piece:
    """Steps between two cuts. Pieces with one `form` compute the same function of their operands."""

    def __init__(self, steps: list[_Step], kinds: tuple[int, ...], end: int, last_use: dict[_Value, int]) -> None:
        made = dict.fromkeys(value for step in steps for value in step.results)
        read = [value for step in steps for value in step.operands]
        self.steps = steps
        self.operands = [value for value in dict.fromkeys(read) if value not in made]
        self.results = [value for value in made if last_use.get(value, 0) >= end]
        self.spent = [value for value in self.operands if last_use[value] < end and value.constant is None]
        numbers = {value: number for number, value in enumerate([*self.operands, *made])}
        self.form = kinds, *(tuple(map(numbers.get, values)) for values in (read, self.results, self.spent))

    def evaluate(self, arguments: Sequence[int], *given: Any) -> list[Any]:
        values = {value: value.constant for value in self.operands}
        values.update(zip((self.operands[at] for at in arguments), given, strict=True))
        for step in self.steps:
            params = step.primitive.get_bind_params(step.params)
            with step.settings.manager:
                results = step.primitive.bind(*map(values.get, step.operands), **params)
            values.update(zip(step.results, results if step.primitive.multiple_results else [results], strict=True))
        return [values[value] for value in self.results]


class _Shared:
    """The one function that serves all pieces of a form. A number that is the same in all of them is compiled in."""

    def __init__(self, alike: list[_Piece], inputs: set[_Value]) -> None:
        first, self._inputs = alike[0], inputs
        columns = list(zip(*(piece.operands for piece in alike), strict=True))
        self._arguments = [at for at, column in enumerate(columns) if not _is_one_number(column)]
        # A result takes over a spent operand's memory, or each layer would copy a language model's whole cache.
        room, self._donated = [value.aval for value in first.results], []
        for number, at in enumerate(self._arguments):
            if (value := first.operands[at]) in first.spent and value.aval in room and set(columns[at]) - inputs:
                room.remove(value.aval)
                self._donated.append(number)
        self._function = jax.jit(partial(first.evaluate, self._arguments), donate_argnums=self._donated)

    def run(self, piece: _Piece, values: dict[_Value, Any]) -> None:
        operands = [piece.operands[at] for at in self._arguments]
        given = [values.get(value, value.constant) for value in operands]
        for number in self._donated:
            if operands[number] in self._inputs:  # the caller still needs it
                given[number] = jax.device_put(given[number], may_alias=False)
        values.update(zip(piece.results, self._function(*given), strict=True))
        for value in piece.spent:
            del values[value]


def in_pieces(jaxpr: Any) -> Callable[..., list[Any]] | None:
    """The closed jaxpr as a function of its flat inputs, or None if it is better compiled whole."""
    if jaxpr.effects or jaxpr.is_high or jax.device_count() > 1:
        return None
    inputs = [_Value(aval) for aval in jaxpr.in_avals]
    steps: list[_Step] = []
    outputs = _inline(jaxpr, inputs, steps)
    if len(steps := _needed(steps, outputs)) < LEAST_STEPS:
        return None
    dtypes = {value.aval.dtype for step in steps for value in step.results}
    if any(jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype for dtype in dtypes):
        return None  # a block of the model enables 64 bits, which its pieces would not have
    numbers: dict[Hashable, int] = {}
    kinds = tuple(numbers.setdefault(step.kind(), len(numbers)) for step in steps)
    last_use = {value: at for at, step in enumerate(steps) for value in step.operands}
    last_use |= dict.fromkeys(outputs, len(steps))
    tried = (
        [_Piece(steps[start:end], kinds[start:end], end, last_use) for start, end in pairwise(cuts)]
        for cuts in islice(_cuts(kinds, _held(steps, last_use)), MOST_TRIES)
    )
    pieces = max(tried, key=lambda pieces: _gain([piece.form for piece in pieces]), default=None)
    return _chained(inputs, pieces, outputs) if pieces and _gain([each.form for each in pieces]) >= LEAST_GAIN else None


def _chained(inputs: list[_Value], pieces: list[_Piece], outputs: list[_Value]) -> Callable[..., list[Any]]:
    alike: dict[Hashable, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        alike[piece.form].append(piece)
    functions = {form: _Shared(group, set(inputs)) for form, group in alike.items()}
    calls = [partial(functions[piece.form].run, piece) for piece in pieces]

    def run(*given: Any) -> list[Any]:
        values = dict(zip(inputs, given, strict=True))
        for call in calls:
            call(values)
        return [values.get(value, value.constant) for value in outputs]

    return run


def _cuts(kinds: tuple[int, ...], held: list[int]) -> Iterator[list[int]]:
    """Ways to cut before every step of one kind that leave similar pieces. Those that hand least across come first."""
    places: dict[int, set[int]] = defaultdict(lambda: {0, len(kinds)})
    for at, kind in enumerate(kinds):
        places[kind].add(at)
    choices = (sorted(cuts) for cuts in places.values() if len(cuts) > LEAST_GAIN)
    by_traffic = sorted(choices, key=lambda cuts: fmean(held[at] for at in cuts))
    return (cuts for cuts in by_traffic if _gain([(kinds[start:end],) for start, end in pairwise(cuts)]) >= LEAST_GAIN)


def _gain(forms: Sequence[tuple[Any, ...]]) -> float:
    """How many times fewer steps are compiled. Each form starts with the kinds of its steps."""
    return sum(len(form[0]) for form in forms) / sum(len(form[0]) + STEPS_PER_COMPILE for form in set(forms))


def _held(steps: list[_Step], last_use: dict[_Value, int]) -> list[int]:
    """Before each step, how many numbers have been computed and are still needed."""
    changes = [0] * (len(steps) + 2)
    for at, step in enumerate(steps):
        for value in step.results:
            changes[at + 1] += value.aval.size
            changes[last_use.get(value, at) + 1] -= value.aval.size
    return list(accumulate(changes))


def _is_one_number(values: Sequence[_Value]) -> bool:
    if any(value.constant is None or isinstance(value.constant, jax.Array) or value.aval.shape for value in values):
        return False
    return len({np.asarray(value.constant).tobytes() for value in values}) == 1


def _inline(jaxpr: Any, inputs: list[_Value], steps: list[_Step]) -> list[_Value]:
    jaxpr = compat.closed(jaxpr)
    body = jaxpr.jaxpr
    values = dict(zip(body.invars, inputs, strict=True))
    constants = zip(body.constvars, jaxpr.consts, strict=True)
    values |= {variable: _Value(variable.aval, constant) for variable, constant in constants}

    def read(atoms: Sequence[Any]) -> list[_Value]:
        return [_Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in body.eqns:
        if callee := CALLS.get(equation.primitive.name):
            results = _inline(equation.params[callee], read(equation.invars), steps)
        else:
            results = [_Value(variable.aval) for variable in equation.outvars]
            step = _Step(equation.primitive, equation.params, equation.ctx, read(equation.invars), results)
            steps.append(_with_free_start(step))
        values.update(zip(equation.outvars, results, strict=True))
    return read(body.outvars)


def _with_free_start(step: _Step) -> _Step:
    """Each layer reads its own part of a stacked cache or weight, which must not make it a program of its own."""
    if step.primitive is not lax.slice_p or any(stride != 1 for stride in step.params["strides"] or ()):
        return step
    starts = [_Value(jax.typeof(start), start) for start in map(np.int32, step.params["start_indices"])]
    sizes = {"slice_sizes": step.results[0].aval.shape}
    return _Step(lax.dynamic_slice_p, sizes, step.settings, step.operands + starts, step.results)


def _needed(steps: list[_Step], outputs: list[_Value]) -> list[_Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        if not live.isdisjoint(step.results):
            live.update(step.operands)
            kept.append(step)
    return kept[::-1]
