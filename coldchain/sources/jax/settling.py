"""Settle each doubt that a trace left: the path that it lacks gives the same answers, cannot run, or is refused."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise, product
from typing import Any

import jax
import numpy as np

from coldchain import progress
from coldchain.errors import ColdchainError
from coldchain.lowering import compat
from coldchain.sources import sizes, user_code
from coldchain.sources.checkpoints.tensors import Tensor
from coldchain.sources.examples import making
from coldchain.sources.jax.branches import Doubt
from coldchain.sources.jax.calling import Program
from coldchain.sources.jax.symbols import in_own_words, symbols
from coldchain.sources.sizes import Sizes
from coldchain.sources.user_code import ModelCodeError
from coldchain.store.arrays import Arrays

TRIALS = 3  # sizes to try for each doubt
MOST_DOUBTS = 200
REACH, REACH_IN_PAIRS = 1100, 64
MOST_GROWTH = 256  # times the example's elements; beyond it a size is ruled out, not run
TOLERANCE = 1e-4


def settle(program: Program, example: Arrays, constraints: list[str], weight: Callable[[Tensor], Any]) -> None:
    """What has to be assumed is added to `constraints`."""
    _Settling(program, example, constraints, weight).run()


class _Settling:
    def __init__(
        self, program: Program, example: Arrays, constraints: list[str], weight: Callable[[Tensor], Any]
    ) -> None:
        self.program, self.entry, self.example = program, program.entry, example
        self.constraints, self.weight = constraints, weight
        self.usual: Sizes = {
            word: size
            for name, spec in self.entry.inputs.items()
            for word, size in zip(spec.shape or (), example[name].shape, strict=True)
            if isinstance(word, str)
        }
        self.agrees: dict[str, bool | None] = {}

    def run(self) -> None:
        symbolic = symbols(self.entry.dimensions, self.constraints)
        pending = [(doubt, place, symbolic, list[str]()) for doubt, place in self.program.doubts.items()]
        for count, (doubt, place, size_of, earlier) in enumerate(pending):
            if count == MOST_DOUBTS:
                raise ColdchainError(f"The model branches on too many sizes:\n{place}\nGive fixed sizes in `inputs`.")
            conditions = [*earlier, in_own_words(str(doubt))]
            if not earlier:
                self._rule_out_empty(conditions[0])
            if doubt.relation != "==" or _is_never_true(doubt, size_of):
                continue
            trials = list(islice(self._sizes_where(conditions), TRIALS))
            verdicts = [self._agrees_at(trial) for trial in trials]
            if False in verdicts:
                raise self._refusal(doubt, conditions, place, trials[verdicts.index(False)])
            if True in verdicts:  # `a and b` only asks b where a holds
                narrowed = _narrowed(size_of, doubt, trials[verdicts.index(True)])
                pending += [(*found, narrowed, conditions) for found in self._doubts_at(narrowed, size_of)]
            elif trials or not earlier:
                self._assume(_opposite(doubt, conditions))

    def _doubts_at(self, size_of: Mapping[str, Any], before: Mapping[str, Any]) -> list[tuple[Doubt, str]]:
        if str(size_of) == str(before) or not any(map(jax.export.is_symbolic_dim, size_of.values())):
            return []
        try:
            found = self.entry.trace(size_of).doubts
        except ModelCodeError:
            return []
        return [(doubt, place) for doubt, place in found.items() if doubt not in self.program.doubts]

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
        inputs = [jax.numpy.asarray(arrays[name]) for name in self.entry.inputs]
        specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.program.jaxpr.in_avals]  # type: ignore[no-untyped-call]
        with user_code.running(f"Running the model at {_spelled(trial)}"):
            wanted = jax.jit(compat.as_function(there.jaxpr))(*map(self.weight, there.weights), *inputs)
            try:
                traced = jax.export.export(jax.jit(compat.as_function(self.program.jaxpr)))(*specs)
                got = traced.call(*map(self.weight, self.program.weights), *inputs)
            except (ValueError, TypeError, NotImplementedError, jax.errors.JaxRuntimeError):
                return False
        return all(map(_same, wanted, got))

    def _refusal(self, doubt: Doubt, conditions: list[str], place: str, trial: Sizes) -> ColdchainError:
        words = [word for word in self.usual if word in sizes.words(" ".join(conditions))]
        fixed = ", ".join(f"{self.usual[word]} for {word}" for word in words)
        fixes = [f"Give a fixed size in `inputs` ({fixed}), or make the choice with jnp.where."]
        if len(words) > 1:
            fixes.append("If these always have the same size, give them the same word.")
        avoiding = [_opposite(doubt, conditions), *([conditions[0]] if "mod(" in conditions[0] else [])]
        if constraint := next((each for each in avoiding if sizes.holds(each, self.usual)), None):
            fixes.append(f'Or, if the release only has to serve such sizes, add `constraints: ["{constraint}"]`.')
        return ColdchainError(
            f"The model cannot be traced with a dynamic {' and '.join(words)}. It takes another path where "
            f"{' and '.join(conditions)}, and answers differently at {_spelled(trial)}.\n{place}\n{' '.join(fixes)}"
        )


def _opposite(doubt: Doubt, conditions: list[str]) -> str:
    """A constraint under which the conditions do not all hold."""
    if len(conditions) > 1:
        gaps = ("({}) - ({})".format(*condition.split(" == ")) for condition in conditions)
        return " + ".join(f"max({gap}, -({gap}))" for gap in gaps) + " != 0"
    return re.sub(r"^(mod\(\w+, 2\)) != 1$", r"\1 == 0", in_own_words(doubt.opposite))


def _parsed(text: str, size_of: Mapping[str, Any]) -> Any:
    scope = next(size.scope for size in size_of.values() if jax.export.is_symbolic_dim(size))
    return jax.export.symbolic_shape(text, scope=scope)[0]


def _is_never_true(doubt: Doubt, size_of: Mapping[str, Any]) -> bool:
    if doubt.right.startswith("-") and not sizes.words(doubt.right):
        gap = _parsed(doubt.left, size_of) - int(doubt.right)
    else:
        gap = _parsed(doubt.left, size_of) - _parsed(doubt.right, size_of)
    for differs in (lambda: gap > 0, lambda: gap < 0):
        try:
            if differs():  # type: ignore[no-untyped-call]
                return True
        except jax.errors.InconclusiveDimensionOperation:
            pass
    return False


def _narrowed(size_of: Mapping[str, Any], doubt: Doubt, trial: Sizes) -> dict[str, Any]:
    """Sizes at which the doubted equality holds, with as many left symbolic as can be."""
    if {doubt.left, doubt.right} <= set(map(str, size_of.values())) and sizes.words(doubt.right):
        right = _parsed(doubt.right, size_of)
        return {word: right if str(size) == doubt.left else size for word, size in size_of.items()}
    involved = sizes.words(str(doubt))
    return {word: trial[word] if sizes.words(str(size)) & involved else size for word, size in size_of.items()}


def _same(wanted: Any, got: Any) -> bool:
    if wanted.shape != got.shape or wanted.dtype != got.dtype:
        return False
    if not jax.numpy.issubdtype(wanted.dtype, np.inexact):
        return np.array_equal(wanted, got)
    tolerance = max(TOLERANCE, 4 * float(jax.numpy.finfo(wanted.dtype).eps))  # type: ignore[no-untyped-call]
    wanted, got = np.asarray(wanted, np.float64), np.asarray(got, np.float64)
    # The median is the size of a usual element, which a mask's huge numbers or a large offset do not change much.
    finite = wanted[np.isfinite(wanted)]
    spread = float(np.median(np.abs(finite - np.median(finite)))) if finite.size else 0.0
    rounding = tolerance / 10 * np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
    return bool(np.isclose(got, wanted, 0, tolerance * spread + rounding + 1e-7, equal_nan=True).all())


def _spelled(trial: Sizes) -> str:
    return ", ".join(f"{word} = {size}" for word, size in trial.items())
