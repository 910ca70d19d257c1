"""Trace with dynamic dimensions as symbols, working out what the model needs to know of them.

A constraint is assumed only if the model cannot run without it. Where the model merely does something else
beyond it, the release would be wrong there, so the user has to state it.
"""

import math
import re
import traceback
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import Any

from coldchain.config.schema import Config
from coldchain.core.errors import ColdchainError
from coldchain.core.units import listed
from coldchain.sources import examples, sizes, user_code
from coldchain.sources.first_config.code_search import EVALUATION_MODE
from coldchain.sources.jax import branches, exports, positions, windows
from coldchain.sources.jax.calling import Entry, TracedEntry
from coldchain.sources.jax.lowering.stablehlo import NeedsConstraintError
from coldchain.sources.jax.models import Function
from coldchain.sources.jax.symbols import COMPARISON, in_own_words, inequalities, refusal, symbols, unproved_reshapes
from coldchain.sources.sizes import Sizes
from coldchain.sources.user_code import ModelCodeError

MOST_ATTEMPTS = 24
LARGEST_BOUND = 1 << 17
GRID = (1, 2, 3, 4, 5, 8, 17, 1000, 2**31 - 1)
TINY = 16  # JAX's own checks may ask that a size is at least a window or a padding
SIZES_WITHOUT_EXAMPLES = (64, 96, 8, 224)
TRAINING_MODE_SIGNS = ("InvalidRngError", "ModifyScopeVariableError", "use_running_average", '"deterministic"')


def trace(entry: Entry, config: Config, constraints: list[str]) -> TracedEntry:
    """What has to be assumed is added to `constraints`."""
    search = _Search(entry, config, constraints)
    for _ in range(MOST_ATTEMPTS):
        try:
            program = entry.trace(symbols(entry.dimensions, constraints))
            doubts = in_own_words(unproved_reshapes(program.jaxpr)) if entry.dimensions else ""
        except NeedsConstraintError as error:
            assumed = [exports.new_constraint(error, constraints)]
        except ModelCodeError as failure:
            assumed = search.cure(failure)
        else:
            assumed = (search.bound(doubts) or search.multiples(doubts)) if doubts else []
            if not entry.dimensions or not (assumed := assumed or search.allowed(windows.least_sizes(program.jaxpr))):
                constraints += search.allowed(positions.bounds(program.jaxpr)) if entry.dimensions else []
                return program
        constraints += assumed
    raise ColdchainError(f"The dynamic dimensions of {entry.name} need more than {constraints}. Give them fixed sizes.")


class _Search:
    """Learns about the model by tracing it at fixed sizes, which computes nothing."""

    def __init__(self, entry: Entry, config: Config, constraints: list[str]) -> None:
        self.entry, self.config, self.constraints = entry, config, constraints

    def cure(self, failure: ModelCodeError) -> list[str]:
        """The constraints to add before the next attempt."""
        complaint = in_own_words(str(failure.__cause__))
        if found := self.bound(complaint, failure):
            return found
        if self.entry.adapt_to(failure.__cause__):
            return []
        if not self.entry.dimensions:
            raise _with_advice(failure, self.entry)
        if found := self.multiples(complaint) or self.least_size(complaint, failure):
            return found
        first = self.samples[0]
        words = [word for word in first if self.failure_at(first | symbols([word], self.constraints))]
        raise self._refusal(words or self._mentioned(complaint), failure, next(self._met(complaint), None))

    @cached_property
    def samples(self) -> list[Sizes]:
        """Sizes at which the model is meant to work."""
        if given := examples.sizes_given(self.config, self.entry.name, self.entry.inputs):
            return given
        specs = list(self.entry.inputs.values())
        guesses = [sizes.typical(specs, self.constraints, inner) for inner in SIZES_WITHOUT_EXAMPLES]
        return [next((guess for guess in guesses if not self.failure_at(guess)), guesses[0])]

    def failure_at(self, size_of: dict[str, Any]) -> ModelCodeError | None:
        try:
            self.entry.trace(size_of)
        except ModelCodeError as error:
            return error
        return None

    def bound(self, complaint: str, failure: ModelCodeError | None = None) -> list[str]:
        """An inequality that JAX could not decide, if the model fails, at the same line, where it does not hold."""
        for constraint in self._met(complaint):
            if self._always_holds(constraint):
                return [constraint]
            there = (beyond := self._nearest_breach(constraint)) and self.failure_at(beyond)
            if there and (failure is None or _line(there) == _line(failure)):
                return [constraint]
        return []

    def allowed(self, bounds: Iterable[str]) -> list[str]:
        """The new ones of these, but for any that an example breaks, which shows that the model means to."""
        found = [sizes.tidied(in_own_words(bound)) for bound in bounds]
        new = [bound for bound in dict.fromkeys(found) if bound not in self.constraints]
        given = examples.sizes_given(self.config, self.entry.name, self.entry.inputs) if new else []
        return [bound for bound in new if all(sizes.holds(bound, sample) for sample in given)]

    def multiples(self, complaint: str) -> list[str]:
        """For each dimension, the smallest step from an example's size at which the model works again."""
        first = self.samples[0]
        if at_example := self.failure_at(first):
            raise _with_advice(at_example, self.entry)
        found = []
        for word in self._mentioned(complaint):
            common = math.gcd(*(sample[word] for sample in self.samples))
            failures: list[ModelCodeError] = []
            for step in (step for step in range(1, common + 1) if common % step == 0):
                if self._works_beside(word, step, failures):
                    found += [f"mod({word}, {step}) == 0"] if step > 1 and failures else []
                    break
            else:
                if failures and all(sample[word] == common for sample in self.samples) and not self._is_tied(word):
                    raise self._refusal([word], failures[0], None)
        return [constraint for constraint in found if constraint not in self.constraints]

    def least_size(self, complaint: str, failure: ModelCodeError) -> list[str]:
        """A small lower bound that satisfies a check within JAX, as opposed to an `if` of the user's own."""
        if _is_users_comparison(failure):
            return []
        words = self._mentioned(complaint)

        def bounds(size: int) -> list[str]:
            return [f"{word} >= {min(size, *(sample[word] for sample in self.samples))}" for word in words]

        def helps(size: int) -> bool:
            after = self.failure_at(symbols(self.entry.dimensions, self.constraints + bounds(size)))
            return after is None or _line(after) != _line(failure)

        if not helps(TINY):
            return []
        least = bounds(bisect_left(range(TINY), True, lo=2, key=helps))
        return [constraint for constraint in least if not constraint.endswith(" 1")]

    def _refusal(self, words: list[str], failure: ModelCodeError, constraint: str | None) -> ColdchainError:
        details = user_code.describe(failure.__cause__ or failure)
        details = re.sub(r"(?s)\nThis error arises for.*?(?=\n  \S+:\d+ in |$)", "", in_own_words(details))
        return refusal(words, self.samples[0], details, "rewrite that line so that it works for any size", constraint)

    def _met(self, complaint: str) -> Iterator[str]:
        """The new inequalities that the complaint suggests and that all examples meet."""
        for option in sizes.about(list(dict.fromkeys(inequalities(complaint))), self.entry.dimensions):
            is_new = sizes.words(option) and option not in self.constraints
            if is_new and all(sizes.holds(option, sample) for sample in self.samples):
                yield option

    def _always_holds(self, constraint: str) -> bool:
        """JAX cannot prove much of a product, not even that `batch*length - batch` is no less than zero."""
        words = sorted(sizes.words(constraint))
        grid = (dict(zip(words, point, strict=True)) for point in product(GRID, repeat=len(words)))
        is_product = re.search(r"[^\W\d]\w*\)?\*[^\W\d]", constraint) and len(words) <= 4
        return bool(is_product) and all(
            sizes.holds(constraint, at) or sizes.broken(self.constraints, at) for at in grid
        )

    def _nearest_breach(self, constraint: str) -> Sizes | None:
        first = self.samples[0]
        for word in sorted(sizes.words(constraint)):
            for size in (*range(first[word], 0, -1), *range(first[word], LARGEST_BOUND)):
                trial = first | {word: size}
                if not sizes.holds(constraint, trial) and not sizes.broken(self.constraints, trial):
                    return trial
        return None

    def _works_beside(self, word: str, step: int, failures: list[ModelCodeError]) -> bool:
        first = self.samples[0]
        for trial in (first | {word: size} for size in (first[word] + step, first[word] - step) if size > 0):
            if not sizes.broken(self.constraints, trial):
                if (failure := self.failure_at(trial)) is None:
                    return True
                failures.append(failure)
        return False

    def _is_tied(self, word: str) -> bool:
        """Whether the dimension can change together with others, as one that has to equal another can."""
        first = self.samples[0]
        return any(
            not self.failure_at(first | {word: 2 * first[word], other: 2 * first[other]})
            for other in first.keys() - {word}
        )

    def _mentioned(self, complaint: str) -> list[str]:
        return [word for word in self.entry.dimensions if word in sizes.words(complaint)] or self.entry.dimensions


def _line(failure: ModelCodeError) -> list[tuple[str, int | None]]:
    return [(frame.filename, frame.lineno) for frame in user_code.frames(failure.__cause__ or failure)[-1:]]


def _is_users_comparison(failure: ModelCodeError) -> bool:
    error = failure.__cause__ or failure
    frames = traceback.extract_tb(error.__traceback__)
    callers = [frame for frame in frames if "shape_poly" not in frame.filename and frame.filename != branches.__file__]
    return bool(COMPARISON.search(str(error))) and callers[-1] in user_code.frames(error)


def _with_advice(failure: ModelCodeError, entry: Entry) -> ModelCodeError:
    if any(sign in str(failure) for sign in TRAINING_MODE_SIGNS):
        advice = "If the module is in training mode, switch that off with source.call_args, such as `{train: false}`."
        call_args = entry.model.use.call_args
        if given := [name for name, value in EVALUATION_MODE.items() if call_args.get(name) is value]:
            advice = f"The module is in training mode though `{given[0]}` is set. Pass that on to its layers."
    elif type(failure.__cause__).__name__.startswith(("Tracer", "Concretization", "NonConcrete")):
        advice = "The model must work under jax.jit: use jnp.where or lax.cond for choices that depend on values."
    elif isinstance(entry.model, Function) and isinstance(saved := entry.model.use.saved, dict):
        advice = (
            "Check the model's code and `inputs`. A function gets the checkpoint as saved, or the part that "
            f"source.select names; its top-level keys are: {listed(map(str, saved))}."
        )
    elif isinstance(entry.model, Function) and entry.model.use.saved is None:
        advice = "Check the model's code and `inputs`. With no source.checkpoint, a function gets only the inputs."
    else:
        advice = "Check the model's code, and that `inputs` and the checkpoint are the ones that it expects."
    failure.args = (f"{failure}\n{advice}",)
    return failure
