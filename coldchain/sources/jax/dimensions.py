"""Trace with dynamic dimensions as symbols, working out what the model needs to know of them.

A constraint is assumed only if the model cannot run without it. Where the model merely does something else
beyond it, the release would be wrong there, so the user has to state it.
"""

import math
import re
import traceback
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax

from coldchain import progress
from coldchain.config.schema import Config
from coldchain.errors import ColdchainError, ConfigError
from coldchain.sources import examples, sizes, user_code
from coldchain.sources.jax.calling import Entry, Program
from coldchain.sources.sizes import Sizes
from coldchain.sources.user_code import ModelCodeError

MOST_ATTEMPTS = 24
LARGEST_BOUND = 1 << 17
TINY = 16  # JAX's own checks may ask for a size of at least a window or a padding
SIZES_WITHOUT_EXAMPLES = (64, 96, 8, 224)
MULTIPLE = re.compile(r"\s*(?:mod\(\s*(\w+)\s*,\s*(\d+)\s*\)|(\w+)\s*%\s*(\d+))\s*==\s*0\s*")
COMPARISON = re.compile(r"'([^']+)' (>=|<=|>|<) '([^']+)' is inconclusive")


def trace(entry: Entry, config: Config, constraints: list[str]) -> Program:
    """What has to be assumed is added to `constraints`."""
    search = _Search(entry, config, constraints)
    for _ in range(MOST_ATTEMPTS):
        try:
            return entry.trace(_symbols(entry.dimensions, constraints))
        except ModelCodeError as error:
            failure = error
        if found := search.bound(failure):
            assumed = [found]
        elif entry.adapt_to(failure.__cause__):
            continue
        elif not entry.dimensions:
            raise _with_advice(failure)
        elif not (assumed := search.multiples(failure)):
            break
        progress.say(f"assuming {' and '.join(assumed)}, without which the model cannot run")
        constraints += assumed
    raise search.refusal(failure)


def _symbols(dimensions: list[str], constraints: list[str]) -> dict[str, Any]:
    """JAX reasons far better about `8*k` than about a size that is said to be a multiple of 8."""
    factors = dict.fromkeys(dimensions, 1)
    others = []
    for constraint in sizes.about(constraints, dimensions):
        if match := MULTIPLE.fullmatch(constraint):
            word, factor = filter(None, match.groups())
            factors[word] = math.lcm(factors[word], int(factor))
        else:
            others.append(re.sub(r">(?!=)", ">= 1 +", re.sub(r"<(?!=)", "<= -1 +", constraint)))
    terms = {word: word if factor == 1 else f"{factor}*{word}_over_{factor}" for word, factor in factors.items()}
    try:
        scope = jax.export.SymbolicScope([re.sub(r"\w+", lambda m: terms.get(m[0], m[0]), text) for text in others])
        return {word: jax.export.symbolic_shape(term, scope=scope)[0] for word, term in terms.items()}
    except ValueError as error:
        raise ConfigError(
            f"JAX does not accept these dimensions or constraints: {error}. Write constraints like `length <= 512`."
        ) from None


class _Search:
    """Learns about the model by tracing it at fixed sizes, which computes nothing."""

    def __init__(self, entry: Entry, config: Config, constraints: list[str]) -> None:
        self.entry, self.config, self.constraints = entry, config, constraints

    @cached_property
    def samples(self) -> list[Sizes]:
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

    def bound(self, failure: ModelCodeError) -> str | None:
        """An inequality that JAX could not decide, if the model fails at the same line where it does not hold."""
        for constraint in self._inequalities(failure):
            if beyond := self._nearest_breach(constraint):
                there = self.failure_at(beyond)
                is_tiny = all(size <= min(TINY, self.samples[0][word]) for word, size in self._moved(beyond).items())
                if (there and _line(there) == _line(failure)) or (is_tiny and _arose_in_library(failure)):
                    return constraint
        return None

    def multiples(self, failure: ModelCodeError) -> list[str]:
        """For each dimension, the smallest step from an example's size at which the model works again."""
        first = self.samples[0]
        if at_example := self.failure_at(first):
            raise _with_advice(at_example)
        found = []
        for word in self._mentioned(failure):
            common = math.gcd(*(sample[word] for sample in self.samples))
            steps = (step for step in range(1, common + 1) if common % step == 0)
            step = next((step for step in steps if self._works_beside(first, word, step)), 1)
            if step > 1 and (constraint := f"mod({word}, {step}) == 0") not in self.constraints:
                found.append(constraint)
        return found

    def refusal(self, failure: ModelCodeError) -> ColdchainError:
        first = self.samples[0]
        alone = (word for word in first if self.failure_at(first | _symbols([word], self.constraints)))
        words = list(alone) or self._mentioned(failure)
        fixed = ", ".join(f"{first[word]} for {word}" for word in words)
        fix = f"Give a fixed size in `inputs` ({fixed}), or rewrite that line so that it works for any size."
        if constraint := next(self._inequalities(failure), None):
            fix = f'If the release only has to serve such sizes, add `constraints: ["{constraint}"]`. Otherwise g{fix[1:]}'
        details = user_code.describe(failure.__cause__ or failure)
        details = re.sub(r"(?s)\nThis error arises for.*?(?=\n  \S+:\d+ in |$)", "", details)
        return ColdchainError(f"The model cannot be traced with a dynamic {' and '.join(words)}. {details}\n{fix}")

    def _inequalities(self, failure: ModelCodeError) -> Iterator[str]:
        """Those that would settle a comparison, a min or a max in the message, and that all examples meet."""
        text = _message(failure)
        options = []
        for left, relation, right in COMPARISON.findall(text):
            is_tie_low = relation in ("<=", ">")
            options += [f"{left} <= {_plus(right, is_tie_low - 1)}", f"{left} >= {_plus(right, is_tie_low)}"]
        for left, right in _extremum_operands(text):
            options += [f"{left} <= {right}", f"{left} >= {right}"]
        for option in sizes.about(list(dict.fromkeys(options)), self.entry.dimensions):
            if option not in self.constraints and all(sizes.holds(option, sample) for sample in self.samples):
                yield option

    def _nearest_breach(self, constraint: str) -> Sizes | None:
        first = self.samples[0]
        for word in sorted(sizes.words(constraint)):
            for way in (range(first[word], 0, -1), range(first[word], LARGEST_BOUND)):
                for trial in (first | {word: size} for size in way):
                    if not sizes.holds(constraint, trial) and not sizes.broken(self.constraints, trial):
                        return trial
        return None

    def _moved(self, trial: Sizes) -> Sizes:
        return {word: size for word, size in trial.items() if size != self.samples[0][word]}

    def _works_beside(self, sample: Sizes, word: str, step: int) -> bool:
        trials = (sample | {word: size} for size in (sample[word] + step, sample[word] - step) if size > 0)
        return any(not sizes.broken(self.constraints, trial) and not self.failure_at(trial) for trial in trials)

    def _mentioned(self, failure: ModelCodeError) -> list[str]:
        words = sizes.words(_message(failure))
        return [word for word in self.entry.dimensions if word in words] or self.entry.dimensions


def _message(failure: ModelCodeError) -> str:
    """In the config's own words for the dimensions."""
    text = re.sub(r"\b(\d+)\*(\w+)_over_\1\b", r"\2", str(failure.__cause__))
    return re.sub(r"\b(\w+)_over_(\d+)\b", r"floordiv(\1, \2)", text)


def _extremum_operands(text: str) -> Iterator[tuple[str, str]]:
    operand = r"(?:[^(),]|\((?:[^()]|\([^()]*\))*\))+"
    for left, right in re.findall(rf"(?=\b(?:min|max)\(({operand}), ({operand})\))", text):
        yield (left, right) if sizes.words(left) else (right, left)


def _plus(expression: str, number: int) -> str:
    if re.fullmatch(r"-?\d+", expression):
        return str(int(expression) + number)
    return f"{expression} {'+' if number > 0 else '-'} 1" if number else expression


def _line(failure: ModelCodeError) -> list[tuple[str, int | None]]:
    return [(frame.filename, frame.lineno) for frame in user_code.frames(failure.__cause__ or failure)[-1:]]


def _arose_in_library(failure: ModelCodeError) -> bool:
    """Whether it was JAX, and not the user's own `if`, that compared the sizes."""
    error = failure.__cause__ or failure
    if not COMPARISON.search(str(error)):
        return True
    callers = [frame for frame in traceback.extract_tb(error.__traceback__) if "shape_poly" not in frame.filename]
    return user_code.is_library(callers[-1].filename)


def _with_advice(failure: ModelCodeError) -> ModelCodeError:
    kind = type(failure.__cause__).__name__
    if (
        kind in ("InvalidRngError", "ModifyScopeVariableError")
        or 'No "' in str(failure)
        or "use_running_average" in str(failure)
    ):
        advice = "If the module is in training mode, switch that off with source.call_args, such as `{train: false}`."
    elif kind.startswith(("Tracer", "Concretization")):
        advice = "The model must work under jax.jit: use jnp.where or lax.cond for choices that depend on values."
    else:
        advice = "Check the model's code, and that `inputs` and the checkpoint are the ones that it expects."
    failure.args = (f"{failure}\n{advice}",)
    return failure
