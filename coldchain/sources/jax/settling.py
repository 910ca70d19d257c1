"""Settle each doubt that a trace left: the path that it lacks gives the same answers, cannot run, or is refused."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice, pairwise, product
from typing import Any

import jax
import numpy as np

from coldchain.core import progress
from coldchain.core.errors import ColdchainError, ConfigError
from coldchain.sources import sizes, user_code
from coldchain.sources.checkpoints.tensors import Tensor
from coldchain.sources.examples import making
from coldchain.sources.jax.branches import Doubt
from coldchain.sources.jax.calling import TracedEntry
from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.symbols import in_own_words, refusal, symbols
from coldchain.sources.sizes import Sizes
from coldchain.sources.user_code import ModelCodeError
from coldchain.store.arrays import Array, Arrays

TRIALS = 3  # sizes to try for each doubt
MOST_DOUBTS = 200
REACH, REACH_IN_PAIRS = 1100, 64
MOST_GROWTH = 256  # times the example's elements; beyond it a size is ruled out, not run
TOLERANCE = 1e-4


def settle(program: TracedEntry, example: Arrays, constraints: list[str], weight: Callable[[Tensor], Any]) -> None:
    """What has to be assumed is added to `constraints`."""
    _Settling(program, example, constraints, weight).run()


class _Settling:
    def __init__(
        self, program: TracedEntry, example: Arrays, constraints: list[str], weight: Callable[[Tensor], Any]
    ) -> None:
        self.program, self.entry, self.example = program, program.entry, example
        self.constraints, self.weight = constraints, weight
        self.usual = sizes.found_in({name: example[name] for name in self.entry.inputs}, self.entry.inputs)
        self.agrees: dict[str, bool | None] = {}

    def run(self) -> None:
        for doubt in self.program.doubts:
            self._rule_out_empty(in_own_words(str(doubt)))
        pending = [([doubt], place) for doubt, place in self.program.doubts.items() if not doubt.proved]
        for count, (path, place) in enumerate(pending):
            if count == MOST_DOUBTS:
                raise ColdchainError(f"The model branches on too many sizes:\n{place}\nGive fixed sizes in `inputs`.")
            conditions = [in_own_words(str(doubt)) for doubt in path]
            trials = list(islice(self._sizes_where(conditions), TRIALS))
            verdicts = [self._agrees_at(trial) for trial in trials]
            if False in verdicts:
                raise self._refusal(path, conditions, place, trials[verdicts.index(False)])
            if True in verdicts:  # `a and b` only asks b where a holds
                further = self._doubts_where(conditions, trials[verdicts.index(True)])
                known = {*self.program.doubts, *path}
                pending += [([*path, new], at) for new, at in further.items() if not (new.proved or new in known)]
            elif (trials or len(path) == 1) and (constraint := self._avoiding(path)):
                self._assume(constraint)

    def _doubts_where(self, conditions: list[str], trial: Sizes) -> dict[Doubt, str]:
        try:
            size_of = symbols(self.entry.dimensions, [*self.constraints, *conditions])
        except (ConfigError, NotImplementedError):  # JAX takes few equations
            involved = sizes.words(" ".join(conditions))
            size_of = symbols(self.entry.dimensions, self.constraints) | {word: trial[word] for word in involved}
        if not any(map(jax.export.is_symbolic_dim, size_of.values())):
            return {}
        doubts: dict[Doubt, str] = {}
        with suppress(ModelCodeError):
            self.entry.trace(size_of, doubts)
        return doubts

    def _avoiding(self, path: list[Doubt]) -> str | None:
        """A constraint that the example meets, under which the trace is not in doubt."""
        opposites = (in_own_words(doubt.opposite) for doubt in reversed(path))
        return next((each for each in opposites if sizes.holds(each, self.usual)), None)

    def _rule_out_empty(self, condition: str) -> None:
        """A trace stands for sizes from 1 up. That only matters where the code asks."""
        for word in sorted(sizes.words(condition) & self.usual.keys()):
            empty = self.usual | {word: 0}
            is_new = not sizes.holds(condition, self.usual | {word: 1}) and not sizes.broken(self.constraints, empty)
            if is_new and sizes.holds(condition, empty):
                self._assume(f"{word} >= 1")

    def _assume(self, constraint: str) -> None:
        if constraint not in self.constraints:
            self.constraints.append(constraint)

    def _sizes_where(self, conditions: Sequence[str]) -> Iterator[Sizes]:
        """Allowed sizes that meet the conditions, the nearest to the example's first."""
        text = " ".join(conditions)
        words = [word for word in self.usual if word in sizes.words(text)]
        numbers = [int(number) for number in re.findall(r"\b\d+\b", text)]
        notable = [size for size in dict.fromkeys([*numbers, *self.usual.values(), 1, 2, 4]) if size > 0]

        def near(word: str, reach: int) -> list[int]:
            return sorted({*range(1, reach), *notable}, key=lambda size: abs(size - self.usual[word]))

        changes = chain(
            ({word: size} for word in words for size in near(word, REACH)),
            (dict(zip(words, point, strict=True)) for point in product(notable, repeat=min(len(words), 4))),
            (
                {first: one, second: other}
                for first, second in pairwise(words)
                for one, other in product(near(first, REACH_IN_PAIRS), near(second, REACH_IN_PAIRS))
            ),
        )
        seen = []
        for trial in (self.usual | change for change in changes):
            fits = all(sizes.holds(condition, trial) for condition in conditions)
            if fits and trial not in seen and not sizes.broken(self.constraints, trial):
                seen.append(trial)
                yield trial

    def _agrees_at(self, trial: Sizes) -> bool | None:
        """Whether the model gives what the trace gives. None if it cannot be run at these sizes."""
        if str(trial) not in self.agrees:
            self.agrees[str(trial)] = self._compare(trial)
        return self.agrees[str(trial)]

    def _compare(self, trial: Sizes) -> bool | None:
        growth = np.prod([trial[word] / max(size, 1) for word, size in self.usual.items()])
        if growth > MOST_GROWTH and np.prod(list(trial.values()), dtype=float) > 1 << 16:
            return None
        try:
            there = self.entry.trace(trial)
        except ModelCodeError:
            return None
        if list(there.signature.outputs) != list(self.program.signature.outputs):
            return False
        progress.say(f"trying the model at {_spelled(trial)}")
        arrays = making.resized(self.example, self.entry.inputs, trial)
        model = jax.jit(compat.as_function(there.jaxpr))
        # An example may hide the difference, as a mask of all ones does.
        for given in (arrays, _varied(arrays)):
            inputs = [jax.numpy.asarray(given[name]) for name in self.entry.inputs]
            with user_code.running(f"Running the model at {_spelled(trial)}"):
                wanted = model(*map(self.weight, there.weights), *inputs)
            try:
                got = self._traced(*map(self.weight, self.program.weights), *inputs)
            except (ValueError, TypeError, jax.errors.JaxRuntimeError):  # the trace does not fit these sizes
                return False
            if not all(map(_same, wanted, got)):
                return False
        return True

    @cached_property
    def _traced(self) -> Any:
        """The trace, for any sizes."""
        specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.program.jaxpr.in_avals]
        return jax.jit(jax.export.export(jax.jit(compat.as_function(self.program.jaxpr)))(*specs).call)

    def _refusal(self, path: list[Doubt], conditions: list[str], place: str, trial: Sizes) -> ColdchainError:
        where = " and ".join(conditions)
        reason = f"It takes another path where {where}, and answers differently at {_spelled(trial)}.\n{place}"
        words = [word for word in self.usual if word in sizes.words(" ".join(conditions))]
        constraint = self._avoiding(path) or (conditions[0] if "mod(" in conditions[0] else None)
        return refusal(words, self.usual, reason, "make the choice with jnp.where", constraint)


def _varied(arrays: Arrays) -> Arrays:
    """Other values, in which whole numbers are also zero in places."""
    generator = np.random.default_rng(0)
    thinned = {name: x * (generator.random(x.shape) < 0.7) for name, x in arrays.items() if _is_whole(x)}
    return making.probe(arrays) | thinned


def _is_whole(array: Array) -> bool:
    return array.dtype.kind in "biu" or bool(np.isin(array, (0, 1)).all())


def _same(wanted: Any, got: Any) -> bool:
    if wanted.shape != got.shape or wanted.dtype != got.dtype:
        return False
    if not jax.numpy.issubdtype(wanted.dtype, np.inexact):
        return np.array_equal(wanted, got)
    tolerance = max(TOLERANCE, 4 * float(jax.numpy.finfo(wanted.dtype).eps))
    wanted, got = np.asarray(wanted, np.float64), np.asarray(got, np.float64)
    # The median is the size of a usual element, which a mask's huge numbers or a large offset do not change much.
    finite = wanted[np.isfinite(wanted)]
    spread = float(np.median(np.abs(finite - np.median(finite)))) if finite.size else 0.0
    rounding = tolerance / 10 * np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
    return bool(np.isclose(got, wanted, 0, tolerance * spread + rounding + 1e-7, equal_nan=True).all())


def _spelled(trial: Sizes) -> str:
    return ", ".join(f"{word} = {size}" for word, size in trial.items())
